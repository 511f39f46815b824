"""Where each tensor of a Hugging Face checkpoint lies in one rank's shards."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import (
    Attention,
    Block,
    DeltaRule,
    LatentAttention,
    Mamba2,
    ModelSpec,
    MoE,
    Names,
)
from harnesses.megatron import delta, latent
from harnesses.megatron.compat.layers import expert_weights, norm_weight, sinks
from harnesses.megatron.compat.mamba import convolution
from harnesses.megatron.experts import LINEARS
from harnesses.megatron.shards import Named, Placed, Placement, Stacked, joined, plain, sections


def placements(network: Any, spec: ModelSpec) -> dict[str, Placed]:
    groups, names, found = network.pg_collection, spec.names, dict[str, Placed]()
    table = f"{names.root}.{names.embeddings}.weight"
    if network.pre_process:
        embeddings = network.embedding.word_embeddings.weight
        found[table] = plain(embeddings, groups.tp, 0, spec.vocab_size)
    for layer in network.decoder.layers:
        path = f"{names.root}.layers.{layer.layer_number - 1}"
        blocks = spec.layers[layer.layer_number - 1]
        for block, (norm, name) in zip(blocks, names.blocks, strict=True):
            found[f"{path}.{norm}.weight"] = plain(_norm(block, layer))
            owner = f"{path}.{names.delta_rule if isinstance(block, DeltaRule) else name}"
            found |= {f"{owner}.{own}": it for own, it in _block(block, layer, groups, names)}
    if network.post_process:
        last = getattr(network.decoder, "final_norm" if spec.single_blocks else "final_layernorm")
        found[f"{names.root}.{names.final_norm}.weight"] = plain(last.weight)
        # With tied embeddings, a pipeline's last stage has a copy of them.
        if (head := network.output_layer.weight) is not None:
            name = table if spec.tied else "lm_head.weight"
            found[name] = plain(head, groups.tp, 0, spec.vocab_size)
    placed = {id(it) for placement in found.values() for it in placement.parameters}
    left = [name for name, it in network.named_parameters() if id(it) not in placed and it.numel()]
    if left:
        raise ValueError(f"The checkpoint has no counterpart of Megatron's {left[0]}.")
    return {names.stored(name): placement for name, placement in found.items()}


def _norm(block: Block, layer: Any) -> Tensor:
    if isinstance(block, Attention | DeltaRule):
        first = "in_proj" if isinstance(block, DeltaRule) else "linear_qkv"
        return norm_weight(layer.input_layernorm, getattr(layer.self_attention, first, None))
    if isinstance(block, Mamba2):
        return norm_weight(layer.norm, layer.mixer.in_proj)
    return norm_weight(layer.pre_mlp_layernorm, getattr(layer.mlp, "linear_fc1", None))


def _block(block: Block, layer: Any, groups: Any, names: Names) -> Iterator[Named]:
    """Under their names within the block."""
    if isinstance(block, LatentAttention):
        return latent.placements(block, layer.self_attention, groups.tp)
    if isinstance(block, Attention):
        return _attention(block, layer.self_attention, groups.tp)
    if isinstance(block, DeltaRule):
        return delta.placements(block, layer.self_attention, groups.tp)
    if isinstance(block, Mamba2):
        return _mamba(layer.mixer, groups.tp)
    if isinstance(block, MoE):
        return _moe(block, layer.mlp, groups, names)
    return _mlp("", layer.mlp.linear_fc1.weight, layer.mlp.linear_fc2.weight, groups.tp)


def _mamba(mixer: Any, group: Any) -> Iterator[Named]:
    names = "in_proj.weight", "conv1d.weight", "conv1d.bias"
    for name, fused in zip(names, (mixer.in_proj.weight, *convolution(mixer)), strict=True):
        places = joined(sections(group.size(), tuple(fused.partition_sizes)))
        yield name, Placement(fused, group, 0, places)
    for name in "A_log", "D", "dt_bias", "norm.weight":
        yield name, plain(mixer.get_parameter(name), group)
    yield "out_proj.weight", plain(mixer.out_proj.weight, group, 1)


def _attention(block: Attention, attention: Any, group: Any) -> Iterator[Named]:
    # Each key head comes after its query heads and their gates, and before its value head.
    size, shared = block.head_size, block.heads // block.kv_heads
    *queries, keys, values = sections(
        block.kv_heads, (*[shared * size] * (1 + block.gate), size, size)
    )
    # In a checkpoint, each head's gate follows its query.
    by_head = torch.cat([joined([it]).view(-1, size) for it in queries], 1).flatten()
    for kind in ("weight", "bias") if block.qkv_bias else ("weight",):
        for name, places in ("q", by_head), ("k", keys), ("v", values):
            fused = getattr(attention.linear_qkv, kind)
            yield f"{name}_proj.{kind}", Placement(fused, group, 0, places)
    yield "o_proj.weight", plain(attention.linear_proj.weight, group, 1)
    if block.output_bias:
        yield "o_proj.bias", plain(attention.linear_proj.bias)
    if block.sinks:
        yield "sinks", plain(sinks(attention), group)
    if block.qk_norm:
        yield "q_norm.weight", plain(attention.q_layernorm.weight)
        yield "k_norm.weight", plain(attention.k_layernorm.weight)


def _moe(block: MoE, mlp: Any, groups: Any, names: Names) -> Iterator[Named]:
    kinds = ("weight", "bias") if block.bias else ("weight",)
    yield from ((f"{names.router}.{kind}", plain(getattr(mlp.router, kind))) for kind in kinds)
    if block.router == "sigmoid":
        yield f"{names.router}.e_score_correction_bias", plain(mlp.router.expert_bias)
    if names.transposed_experts:
        for kind, end in zip(kinds, ("", "_bias"), strict=False):
            firsts, seconds = (expert_weights(mlp.experts, name, kind) for name in LINEARS)
            yield f"experts.gate_up_proj{end}", Stacked(firsts, groups.ep, interleaved=True)
            yield f"experts.down_proj{end}", Stacked(seconds, groups.ep, interleaved=False)
    else:
        firsts, seconds = (expert_weights(mlp.experts, name) for name in LINEARS)
        for expert, first, second in zip(mlp.local_expert_indices, firsts, seconds, strict=True):
            yield from _mlp(f"experts.{expert}.", first, second, groups.expt_tp)
    if block.latent:
        for name in "fc1_latent_proj.weight", "fc2_latent_proj.weight":
            yield name, plain(mlp.get_parameter(name))
    if block.shared:
        weights = mlp.shared_experts.linear_fc1.weight, mlp.shared_experts.linear_fc2.weight
        yield from _mlp(f"{names.shared_expert}.", *weights, groups.tp)
    if block.shared_gate:
        yield f"{names.shared_expert}_gate.weight", plain(mlp.shared_experts.gate_weight)


def _mlp(prefix: str, first: Tensor, second: Tensor, group: Any) -> Iterator[Named]:
    """Each rank has its part of the gate, if there is one, and then of the up projection."""
    width = second.shape[1]
    names = ["up_proj"] if len(first) == width else ["gate_proj", "up_proj"]
    for name, places in zip(names, sections(group.size(), (width,) * len(names)), strict=True):
        yield f"{prefix}{name}.weight", Placement(first, group, 0, places)
    yield f"{prefix}down_proj.weight", plain(second, group, 1)
