"""Which modules of a Transformers model show which points, for tracing."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.tracing.points import Site

LAYER = {
    "input_layernorm": Site(("input",), ("attention_norm",)),
    "self_attn.q_proj": Site(outputs=("q",)),
    "self_attn.k_proj": Site(outputs=("k",)),
    "self_attn.v_proj": Site(outputs=("v",)),
    "self_attn.q_norm": Site(outputs=("q_norm",)),
    "self_attn.k_norm": Site(outputs=("k_norm",)),
    "self_attn.q_a_proj": Site(outputs=("q_a",)),
    "self_attn.q_a_layernorm": Site(outputs=("q_a_norm",)),
    "self_attn.q_b_proj": Site(outputs=("q",)),
    "self_attn.kv_a_proj_with_mqa": Site(outputs=("kv_a",)),
    "self_attn.kv_a_layernorm": Site(outputs=("kv_a_norm",)),
    **{f"linear_attn.in_proj_{name}": Site(outputs=(name,)) for name in "zba"},
    "linear_attn.out_proj": Site(("gated_norm",), ("o",)),
    "self_attn.o_proj": Site(("attention",), ("o",)),
    "post_attention_layernorm": Site(("residual",), ("mlp_norm",)),
    "mlp.gate_proj": Site(outputs=("gate",)),
    "mlp.up_proj": Site(outputs=("up",)),
    "mlp.down_proj": Site(("activation",), ("down",)),
    "mlp.gate": Site(outputs=("route",)),
    "mlp.router": Site(outputs=("route",)),
    "mlp": Site(outputs=("moe",), needs="experts"),
    "mlp.shared_experts.gate_proj": Site(outputs=("gate",)),
    "mlp.shared_experts.up_proj": Site(outputs=("up",)),
    "mlp.shared_experts.down_proj": Site(("activation",), ("down",)),
    "mlp.shared_expert.gate_proj": Site(outputs=("gate",)),
    "mlp.shared_expert.up_proj": Site(outputs=("up",)),
    "mlp.shared_expert.down_proj": Site(("activation",), ("down",)),
    "mlp.shared_expert_gate": Site(outputs=("shared_gate",)),
    "block_sparse_moe.router": Site(outputs=("route",)),
    "block_sparse_moe.experts": Site(outputs=("moe",)),
    # A hybrid's layer.
    "norm": Site(("input",), ("norm",)),
    "mixer": Site(outputs=("moe",), needs="experts"),
    "mixer.in_proj": Site(outputs=("projected",)),
    "mixer.out_proj": Site(("gated_norm",), ("o",)),
    **{f"mixer.{name}_proj": Site(outputs=(name,)) for name in "qkv"},
    "mixer.o_proj": Site(("attention",), ("o",)),
    "mixer.up_proj": Site(outputs=("up",)),
    "mixer.down_proj": Site(("activation",), ("down",)),
    "mixer.gate": Site(outputs=("route",)),
    "mixer.shared_experts.up_proj": Site(outputs=("up",)),
    "mixer.shared_experts.down_proj": Site(("activation",), ("down",)),
}
HEAD = dict.fromkeys(("norm", "norm_f"), Site(("input",), ("final_norm",)))


def _tokens_first(heads: Tensor) -> list[Tensor]:
    return [heads.transpose(1, 2)]


def _beside_gates(size: int, heads: Tensor) -> Sequence[Tensor]:
    return heads.unflatten(-1, (-1, 2, size)).unbind(-2)


# Their attention also puts the heads before the tokens, ahead of its norms.
WITH_POST_NORMS = {
    "post_attention_layernorm": Site(outputs=("post_attention_norm",)),
    "pre_feedforward_layernorm": Site(("residual",), ("mlp_norm",)),
    "post_feedforward_layernorm": Site(outputs=("post_mlp_norm",)),
    "self_attn.q_norm": Site(outputs=("q_norm",), rerun=False, views=_tokens_first),
    "self_attn.k_norm": Site(outputs=("k_norm",), rerun=False, views=_tokens_first),
}


def variants(spec: ModelSpec) -> dict[str, Site]:
    found = dict[str, Site]()
    if spec.post_norms:
        found |= WITH_POST_NORMS
    if spec.attention.gate:
        halves = partial(_beside_gates, spec.attention.head_size)
        found["self_attn.q_proj"] = Site(outputs=("q", "attention_gate"), views=halves)
    if spec.delta:
        widths = [spec.delta.projected[name] for name in "qkv"]
        parts = partial(torch.split, split_size_or_sections=widths, dim=-1)
        found["linear_attn.in_proj_qkv"] = Site(outputs=("q", "k", "v"), views=parts)
    if spec.moe and spec.moe.latent:
        found["mixer.fc1_latent_proj"] = Site(outputs=("latent_down",))
        found["mixer.fc2_latent_proj"] = Site(("routed",), ("latent_up",))
    return found
