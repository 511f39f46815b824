"""A trainer's weights as generation takes them: whole, merged, rounded and by checkpoint name."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

from harnesses.transformers import coverage, lora
from harnesses.transformers.loading import checkpoint_parts


def merged_weights(
    model: Any, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """What to send to an engine that generates in `dtype`. Under FSDP2, every rank takes them all.

    `device` is where the model computes, since adapters are merged there as its passes do.
    """
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise ValueError("FSDP1 hides its parameters from merged_weights. Use FSDP2.")
    for name, view in trained_views(coverage.unwrap(model), dtype, device).items():
        yield name, view.read()


@dataclass(frozen=True)
class Part:
    """One of the tensors of a checkpoint that lie end to end in a parameter."""

    source: "Source"
    module: Any
    leaf: str
    index: int
    shape: Sequence[int]

    def read(self) -> Tensor:
        return self.source.whole(self.module, self.leaf).view(-1, *self.shape)[self.index]

    @torch.no_grad()
    def write(self, tensor: Tensor) -> None:
        """It empties the parameter's adapter, so write all of its parts."""
        self.source.whole.cache_clear()
        if adapted := lora.active(self.module, self.leaf):
            wrapper, adapter = adapted
            wrapper.lora_B[adapter].weight.zero_()
        target, index = getattr(self.module, self.leaf), self.index
        if tuple(self.shape) == target.shape:
            return fill_shard(target, tensor)
        if isinstance(target, DTensor):  # Experts are only ever sharded as torch.chunk deals them.
            mesh, each = target.device_mesh, target.shape[1:].numel() // math.prod(self.shape)
            index -= mesh.get_local_rank() * -(-len(target) // mesh.size()) * each
            target = target.to_local()
        pieces = target.view(target.numel() // math.prod(self.shape), *self.shape)
        if 0 <= index < len(pieces):
            pieces[index] = tensor


@torch.no_grad()
def fill_shard(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's part into place, without communicating."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)


class Source:
    def __init__(self, dtype: torch.dtype | None, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.whole = lru_cache(2)(
            self._whole
        )  # By name, a layer's two stacks of experts alternate.

    @torch.no_grad()
    def _whole(self, module: Any, leaf: str) -> Tensor:
        return lora.merged(module, leaf, self._fetch).detach().contiguous()

    def _fetch(self, tensor: Tensor) -> Tensor:
        rounded = self.dtype if isinstance(tensor, torch.nn.Parameter) else None
        tensor = tensor.to(self.device, rounded or tensor.dtype)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def stored_tensors(network: Any) -> Iterator[tuple[str, Any, str]]:
    """Each one's plain name, module and attribute. Tied parameters come once, and RoPE's never."""
    stored = {id(it) for it in network.state_dict(keep_vars=True).values()}
    for path, module in lora.own_modules(network):
        for leaf, tensor in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ):
            if id(tensor) in stored:
                stored.remove(id(tensor))
                yield f"{path}.{leaf}".replace("._checkpoint_wrapped_module", ""), module, leaf


def trained_views(network: Any, dtype: torch.dtype | None, device: torch.device) -> dict[str, Part]:
    """They hold for today's weights alone. Without a `dtype`, each parameter keeps its own."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
        if lora.is_wrapper(module):
            lora.register(module)
    source, names = Source(dtype, device), coverage.text_spec(network).names
    return {
        part: Part(source, module, leaf, index, shape)
        for name, module, leaf in stored_tensors(network)
        for index, (part, shape) in enumerate(
            checkpoint_parts(names, name, getattr(module, leaf).shape)
        )
    }


def parameter_views(
    network: Any, dtype: torch.dtype | None, device: torch.device
) -> dict[str, Part]:
    """An unknown family's parameters, each whole and under the name that it has in memory."""
    source = Source(dtype, device)
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return {
        name: Part(source, module, leaf, 0, tensor.shape)
        for name, module, leaf in stored_tensors(network)
        if isinstance(tensor := getattr(module, leaf), torch.nn.Parameter)
    }
