"""Where each tensor of a Hugging Face checkpoint lies in one rank's shards."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import Attention, Block, Mamba2, ModelSpec, MoE
from harnesses.megatron.compat.fp8 import Fp8Weight
from harnesses.megatron.compat.layers import expert_weights, norm_weight
from harnesses.megatron.compat.mamba import convolution
from harnesses.megatron.groups import gather
from harnesses.precision import storage


@dataclass(frozen=True)
class Placement:
    """Megatron fuses tensors by interleaving them, and then gives each rank an equal shard.

    Along `dim`, the joined shards hold this tensor's `length` entries in runs of `run`. The first
    run begins at `start`, and the others follow at intervals of `period`.
    """

    parameter: Tensor
    group: Any  # None where every rank has the whole.
    dim: int
    length: int
    start: int
    run: int
    period: int
    fp8: Fp8Weight | None = field(default=None, kw_only=True)  # Megatron's own storage, if any.

    @property
    def shape(self) -> list[int]:
        shape = list(self.parameter.shape)
        shape[self.dim] = self.length
        return shape

    def read(self) -> Tensor:
        joined = self.fp8.read() if self.fp8 else storage.read(self.parameter)
        if self.group is not None:
            joined = gather(self.group, joined, self.dim)
        if self.run == self.length:
            return joined.narrow(self.dim, self.start, self.length)
        return joined.index_select(self.dim, self._indices(0, joined.shape[self.dim])[1])

    def write(self, tensor: Tensor) -> None:
        shard = self.parameter.detach()
        size = shard.shape[self.dim]
        ours, places = self._indices(0 if self.group is None else self.group.rank() * size, size)
        values = tensor.to(shard).index_select(self.dim, ours)
        if self.fp8:
            self.fp8.write(self.dim, places, values)
        else:
            storage.write(self.parameter, self.dim, places, values)

    def _indices(self, first: int, size: int) -> tuple[Tensor, Tensor]:
        pattern = self.length, self.start, self.run, self.period
        return _indices(*pattern, first, size, self.parameter.device)


@dataclass(frozen=True)
class Sectioned(Placement):
    """A tensor of sections end to end, of which each rank has its share of every one."""

    sections: tuple[int, ...]  # Their sizes on one rank.

    def _indices(self, first: int, size: int) -> tuple[Tensor, Tensor]:
        entries = torch.arange(self.length, device=self.parameter.device)
        shares = entries.view(-1, self.run).split(self.sections, 1)
        places = torch.cat([share.flatten() for share in shares]) - first
        inside = (places >= 0) & (places < size)
        return entries[inside], places[inside]


@cache
def _indices(
    length: int, start: int, run: int, period: int, first: int, size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The entries that fall within `size` places from `first`, and where they fall."""
    entries = torch.arange(length)
    places = start + entries // run * period + entries % run - first
    inside = (places >= 0) & (places < size)
    return entries[inside].to(device), places[inside].to(device)


def placements(network: Any, spec: ModelSpec) -> dict[str, Placement]:
    groups, names, found = network.pg_collection, spec.names, {}
    table = f"{names.root}.{names.embeddings}.weight"
    if network.pre_process:
        embeddings = network.embedding.word_embeddings.weight
        found[table] = _plain(embeddings, groups.tp, 0, spec.vocab_size)
    for layer in network.decoder.layers:
        path = f"{names.root}.layers.{layer.layer_number - 1}"
        blocks = spec.layers[layer.layer_number - 1]
        for block, (norm, name) in zip(blocks, names.blocks, strict=True):
            found[f"{path}.{norm}.weight"] = _plain(_norm(block, layer))
            found.update(_block(f"{path}.{name}", block, layer, groups))
    if network.post_process:
        last = getattr(network.decoder, "final_norm" if spec.single_blocks else "final_layernorm")
        found[f"{names.root}.{names.final_norm}.weight"] = _plain(last.weight)
        # With tied embeddings, a pipeline's last stage has a copy of them.
        if (head := network.output_layer.weight) is not None:
            name = table if spec.tied else "lm_head.weight"
            found[name] = _plain(head, groups.tp, 0, spec.vocab_size)
    placed = {id(placement.parameter) for placement in found.values()}
    left = [name for name, it in network.named_parameters() if id(it) not in placed and it.numel()]
    if left:
        raise ValueError(f"The checkpoint has no counterpart of Megatron's {left[0]}.")
    return {names.stored(name): placement for name, placement in found.items()}


def _norm(block: Block, layer: Any) -> Tensor:
    if isinstance(block, Attention):
        return norm_weight(layer.input_layernorm, layer.self_attention.linear_qkv)
    if isinstance(block, Mamba2):
        return norm_weight(layer.norm, layer.mixer.in_proj)
    return norm_weight(layer.pre_mlp_layernorm, getattr(layer.mlp, "linear_fc1", None))


def _block(path: str, block: Block, layer: Any, groups: Any) -> Iterator[tuple[str, Placement]]:
    if isinstance(block, Attention):
        return _attention(path, block, layer.self_attention, groups)
    if isinstance(block, Mamba2):
        return _mamba(path, layer.mixer, groups.tp)
    if isinstance(block, MoE):
        return _moe(path, block, layer.mlp, groups)
    return _mlp(path, layer.mlp.linear_fc1.weight, layer.mlp.linear_fc2.weight, groups.tp)


def _mamba(path: str, mixer: Any, group: Any) -> Iterator[tuple[str, Placement]]:
    names = "in_proj.weight", "conv1d.weight", "conv1d.bias"
    for name, fused in zip(names, (mixer.in_proj.weight, *convolution(mixer)), strict=True):
        pattern = len(fused) * group.size(), 0, len(fused), len(fused)
        yield f"{path}.{name}", Sectioned(fused, group, 0, *pattern, tuple(fused.partition_sizes))
    for name in "A_log", "D", "dt_bias", "norm.weight":
        yield f"{path}.{name}", _plain(mixer.get_parameter(name), group)
    yield f"{path}.out_proj.weight", _plain(mixer.out_proj.weight, group, 1)


def _attention(
    path: str, block: Attention, attention: Any, groups: Any
) -> Iterator[tuple[str, Placement]]:
    qkv = attention.linear_qkv
    # Each key head comes after its query heads, and before its value head.
    size, kv_heads = block.head_size, block.kv_heads
    queries = size * block.heads // kv_heads
    for kind in ("weight", "bias") if block.qkv_bias else ("weight",):
        for name, start, run in (
            ("q", 0, queries),
            ("k", queries, size),
            ("v", queries + size, size),
        ):
            pattern = run * kv_heads, start, run, queries + 2 * size
            yield (
                f"{path}.{name}_proj.{kind}",
                Placement(getattr(qkv, kind), groups.tp, 0, *pattern),
            )
    yield f"{path}.o_proj.weight", _plain(attention.linear_proj.weight, groups.tp, 1)
    if block.qk_norm:
        yield f"{path}.q_norm.weight", _plain(attention.q_layernorm.weight)
        yield f"{path}.k_norm.weight", _plain(attention.k_layernorm.weight)


def _moe(path: str, block: MoE, mlp: Any, groups: Any) -> Iterator[tuple[str, Placement]]:
    yield f"{path}.gate.weight", _plain(mlp.router.weight)
    firsts, seconds = (expert_weights(mlp.experts, name) for name in ("linear_fc1", "linear_fc2"))
    for expert, first, second in zip(mlp.local_expert_indices, firsts, seconds, strict=True):
        yield from _mlp(f"{path}.experts.{expert}", first, second, groups.expt_tp)
    if block.router == "sigmoid":
        yield f"{path}.gate.e_score_correction_bias", _plain(mlp.router.expert_bias)
    if block.shared:
        weights = mlp.shared_experts.linear_fc1.weight, mlp.shared_experts.linear_fc2.weight
        yield from _mlp(f"{path}.shared_experts", *weights, groups.tp)


def _mlp(path: str, first: Tensor, second: Tensor, group: Any) -> Iterator[tuple[str, Placement]]:
    """Each rank has its part of the gate, if there is one, and then of the up projection."""
    run = second.shape[1]
    names = ["up_proj"] if len(first) == run else ["gate_proj", "up_proj"]
    for index, name in enumerate(names):
        yield (
            f"{path}.{name}.weight",
            Placement(first, group, 0, run * group.size(), index * run, run, len(first)),
        )
    yield f"{path}.down_proj.weight", _plain(second, group, 1)


def _plain(parameter: Tensor, group: Any = None, dim: int = 0, length: int = 0) -> Placement:
    length = length or parameter.shape[dim] * (1 if group is None else group.size())
    return Placement(parameter, group, dim, length, 0, length, length)
