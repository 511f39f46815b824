"""Find each tensor of a checkpoint in an inference engine's fused and sharded parameters."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import ModelSpec


@dataclass(frozen=True)
class Piece:
    """This rank's part of one tensor."""

    local: Tensor
    shape: tuple[int, ...]  # Of the whole tensor.
    group: Any = None  # The tensor-parallel ranks, if each has a part.
    dim: int = 0  # Along which their parts join.
    copies: int = 1  # Neighbouring ranks that hold the same part.
    sections: tuple[int, ...] = ()  # Each part has its share of several, such as gate and up.

    def whole(self) -> Tensor:
        group, dim, parts = self.group, self.dim, [self.local]
        if group is not None and group.world_size > 1:
            gathered = group.all_gather(self.local.contiguous()[None], dim=0)
            parts = list(gathered[group.rank_in_group % self.copies :: self.copies])
        if self.sections:
            shares = zip(*(part.split(self.sections, dim) for part in parts), strict=True)
            parts = [share for section in shares for share in section]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return joined.narrow(dim, 0, self.shape[dim])  # Less the vocabulary's padding.


@dataclass(frozen=True)
class LocalExperts:
    first: Tensor  # [experts, gate and up, hidden]
    second: Tensor  # [experts, hidden, width]
    ids: Sequence[int]
    split: bool  # Every rank has a slice of each expert, not whole ones.


Found = Iterator[tuple[str, Piece]]


@dataclass(frozen=True)
class PieceFinder:
    """For vLLM's names of modules, which SGLang shares."""

    spec: ModelSpec
    group: Any
    kind: Callable[[Any], str | None]  # Of a module.
    experts: Callable[[Any], LocalExperts]  # Of a module of the kind "mixture".

    def find(self, network: Any) -> dict[str, Piece]:
        """By checkpoint name. A head that is tied to the embeddings has no name of its own."""
        pieces: dict[str, Piece] = {}
        for path, parameter in network.named_parameters():
            owner, _, leaf = path.rpartition(".")
            if ".experts." not in path and not (owner == "lm_head" and self.spec.tied):
                pieces |= self._dense(owner, network.get_submodule(owner), leaf, parameter.data)
        for path, module in network.named_modules():
            if self.kind(module) == "mixture":
                pieces |= self._experts(path, self.experts(module))
        return {self._stored_name(name): piece for name, piece in pieces.items()}

    def _stored_name(self, name: str) -> str:
        names = self.spec.names
        name = re.sub(r"^model\b", names.root, name).replace("embed_tokens", names.embeddings)
        name = names.stored(name)
        return re.sub(r"\.A$", ".A_log", name).replace(".gate.", f".{names.router}.")

    def _dense(self, path: str, module: Any, leaf: str, local: Tensor) -> Found:
        parent, _, name = path.rpartition(".")
        if name == "qkv_proj":
            heads = module.num_heads, module.num_kv_heads, module.num_kv_heads
            parts = local.split([count * module.head_size for count in heads])
            copies = 1, module.num_kv_head_replicas, module.num_kv_head_replicas
            for letter, part, count in zip("qkv", parts, copies, strict=True):
                yield f"{parent}.{letter}_proj.{leaf}", self._sharded(part, 0, count)
        elif name == "gate_up_proj":
            for half, part in zip(("gate", "up"), local.chunk(2), strict=True):
                yield f"{parent}.{half}_proj.{leaf}", self._sharded(part, 0)
        elif name in ("in_proj", "conv1d"):
            sections = tuple(module.output_partition_sizes)
            yield f"{path}.{leaf}", self._sharded(local, 0, sections=sections)
        elif name == "up_proj" or path.endswith((".mixer", ".mixer.norm")):
            yield f"{path}.{leaf}", self._sharded(local, 0)
        elif name in ("embed_tokens", "lm_head"):
            yield f"{path}.{leaf}", Piece(local, (self.spec.vocab_size, local.shape[1]), self.group)
        elif self.kind(module) == "row_parallel_linear" and leaf == "weight":
            yield f"{path}.{leaf}", self._sharded(local, 1)
        else:
            yield f"{path}.{leaf}", Piece(local, tuple(local.shape))

    def _experts(self, path: str, local: LocalExperts) -> Found:
        first, second, split = local.first, local.second, local.split
        if stacks := self.spec.names.stacked_experts:
            halves = (second.shape[2],) * 2 if split else ()
            yield f"{path}.{stacks[0]}.weight", self._sharded(first, int(split), sections=halves)
            yield f"{path}.{stacks[1]}.weight", self._sharded(second, 2 if split else 0)
            return
        for index, expert in enumerate(local.ids):
            *gate, up = first[index].split(second.shape[2])  # Squared ReLU has no gate.
            parts = *(("gate", it, 0) for it in gate), ("up", up, 0), ("down", second[index], 1)
            for name, part, dim in parts:
                piece = self._sharded(part, dim) if split else Piece(part, tuple(part.shape))
                yield f"{path}.experts.{expert}.{name}_proj.weight", piece

    def _sharded(
        self, local: Tensor, dim: int, copies: int = 1, sections: tuple[int, ...] = ()
    ) -> Piece:
        shape = list(local.shape)
        shape[dim] *= self.group.world_size // copies
        return Piece(local, tuple(shape), self.group, dim, copies, sections)
