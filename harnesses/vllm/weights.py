"""Find each tensor of a checkpoint in a vLLM model's fused and sharded parameters."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from certify.core.spec import ModelSpec, Names
from harnesses.vllm import compat
from harnesses.vllm.settings import LOAD_FORMAT


@dataclass(frozen=True)
class Piece:
    """This rank's part of one tensor."""

    local: Tensor
    shape: tuple[int, ...]  # Of the whole tensor.
    dim: int | None = None  # Along which the tensor-parallel ranks' parts join.
    copies: int = 1  # Neighbouring ranks that hold the same part.
    sections: tuple[int, ...] = ()  # Each part has its share of several, such as gate and up.

    def whole(self) -> Tensor:
        group = get_tp_group()
        if self.dim is None or group.world_size == 1:
            parts = [self.local]
        else:
            gathered = group.all_gather(self.local.contiguous()[None], dim=0)
            parts = list(gathered[group.rank_in_group % self.copies :: self.copies])
        dim = self.dim or 0
        if self.sections:
            shares = zip(*(part.split(self.sections, dim) for part in parts), strict=True)
            parts = [share for section in shares for share in section]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return joined.narrow(dim, 0, self.shape[dim])  # Less the vocabulary's padding.


def load_with(load: Callable[[Any], None]) -> None:
    """Make `load(model)` the loader for `LOAD_FORMAT`."""

    class Loader(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            pass

        def load_weights(self, model: Any, model_config: Any) -> None:
            load(model)

    register_model_loader(LOAD_FORMAT)(Loader)


def find_pieces(network: Any, spec: ModelSpec) -> dict[str, Piece]:
    """By checkpoint name. A head that is tied to the embeddings has no name of its own."""
    pieces: dict[str, Piece] = {}
    for path, parameter in network.named_parameters():
        owner, _, leaf = path.rpartition(".")
        if ".experts." not in path and not (owner == "lm_head" and spec.tied):
            pieces |= _dense(owner, network.get_submodule(owner), leaf, parameter.data, spec)
    for path, module in network.named_modules():
        if compat.module_kind(module) == "mixture":
            pieces |= _experts(path, module, spec.names)
    return {_stored_name(spec.names, name): piece for name, piece in pieces.items()}


def _stored_name(names: Names, name: str) -> str:
    name = re.sub(r"^model\b", names.root, name).replace("embed_tokens", names.embeddings)
    return re.sub(r"\.A$", ".A_log", name).replace(".gate.", f".{names.router}.")


def _dense(
    path: str, module: Any, leaf: str, local: Tensor, spec: ModelSpec
) -> Iterator[tuple[str, Piece]]:
    parent, _, name = path.rpartition(".")
    if name == "qkv_proj":
        heads = module.num_heads, module.num_kv_heads, module.num_kv_heads
        parts = local.split([count * module.head_size for count in heads])
        copies = 1, module.num_kv_head_replicas, module.num_kv_head_replicas
        for letter, part, count in zip("qkv", parts, copies, strict=True):
            yield f"{parent}.{letter}_proj.{leaf}", _sharded(part, 0, count)
    elif name == "gate_up_proj":
        for half, part in zip(("gate", "up"), local.chunk(2), strict=True):
            yield f"{parent}.{half}_proj.{leaf}", _sharded(part, 0)
    elif name in ("in_proj", "conv1d"):
        sections = tuple(module.output_partition_sizes)
        yield f"{path}.{leaf}", _sharded(local, 0, sections=sections)
    elif name == "up_proj" or path.endswith((".mixer", ".mixer.norm")):
        yield f"{path}.{leaf}", _sharded(local, 0)
    elif name in ("embed_tokens", "lm_head"):
        yield f"{path}.{leaf}", Piece(local, (spec.vocab_size, local.shape[1]), 0)
    elif compat.module_kind(module) == "row_parallel_linear" and leaf == "weight":
        yield f"{path}.{leaf}", _sharded(local, 1)
    else:
        yield f"{path}.{leaf}", Piece(local, tuple(local.shape))


def _experts(path: str, block: Any, names: Names) -> Iterator[tuple[str, Piece]]:
    experts = compat.routed_experts(block)
    first, second = experts.w13_weight.data, experts.w2_weight.data
    split = experts.expert_map is None  # Every rank has a slice of each expert, not whole ones.
    if stacks := names.stacked_experts:
        halves = (second.shape[2],) * 2 if split else ()
        yield f"{path}.{stacks[0]}.weight", _sharded(first, 1 if split else 0, sections=halves)
        yield f"{path}.{stacks[1]}.weight", _sharded(second, 2 if split else 0)
        return
    for index, expert in enumerate(compat.local_experts(block)):
        *gate, up = first[index].split(second.shape[2])  # Squared ReLU has no gate.
        parts = *(("gate", it, 0) for it in gate), ("up", up, 0), ("down", second[index], 1)
        for name, part, dim in parts:
            piece = _sharded(part, dim) if split else Piece(part, tuple(part.shape))
            yield f"{path}.experts.{expert}.{name}_proj.weight", piece


def _sharded(local: Tensor, dim: int, copies: int = 1, sections: tuple[int, ...] = ()) -> Piece:
    shape = list(local.shape)
    shape[dim] *= get_tp_group().world_size // copies
    return Piece(local, tuple(shape), dim, copies, sections)
