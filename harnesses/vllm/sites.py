"""Which modules of a vLLM model show which points, for tracing.

Past the first layer, a norm also adds the residual, and returns that sum beside its result.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from certify.core.spec import LatentAttention, ModelSpec
from harnesses.tracing.points import Site

# The fused experts count their calls within a pass.
_MIXTURE = Site(outputs=("moe",), rerun=False)
_ATTENTION = {
    "qkv_proj": Site(outputs=("qkv",)),
    "q_norm": Site(outputs=("q_norm",)),
    "k_norm": Site(outputs=("k_norm",)),
    "attn": Site(("q_rope", "k_rope", None)),
    "o_proj": Site(("attention",), ("o",)),
}

LAYER = {
    "input_layernorm": Site(("input",), ("attention_norm", "input")),
    **{f"{block}.{path}": it for block in ("self_attn", "attn") for path, it in _ATTENTION.items()},
    "self_attn.fused_qkv_a_proj": Site(outputs=("qkv_a",)),
    "self_attn.q_a_proj": Site(outputs=("q_a",)),
    "self_attn.q_a_layernorm": Site(outputs=("q_a_norm",)),
    "self_attn.q_b_proj": Site(outputs=("q",)),
    "self_attn.q_proj": Site(outputs=("q",)),
    "self_attn.kv_a_proj_with_mqa": Site(outputs=("kv_a",)),
    "self_attn.kv_a_layernorm": Site(outputs=("kv_a_norm",)),
    "linear_attn.out_proj": Site(("gated_norm",), ("o",)),
    "post_attention_layernorm": Site(("residual",), ("mlp_norm", "residual")),
    "mlp.gate_up_proj": Site(outputs=("gate_up",)),
    "mlp.down_proj": Site(("activation",), ("down",)),
    "mlp.shared_experts.gate_up_proj": Site(outputs=("gate_up",)),
    "mlp.shared_experts.down_proj": Site(("activation",), ("down",)),
    "mlp.shared_expert.gate_up_proj": Site(outputs=("gate_up",)),
    "mlp.shared_expert.down_proj": Site(("activation",), ("down",)),
    "mlp.shared_expert_gate": Site(outputs=("shared_gate",)),
    "mlp": _MIXTURE,
    "block_sparse_moe": _MIXTURE,
    # A hybrid's layer.
    "norm": Site(("input",), ("norm", "input")),
    "mixer": Site(outputs=("moe",), rerun=False, needs="experts"),
    "mixer.in_proj": Site(outputs=("projected",)),
    "mixer.out_proj": Site(("gated_norm",), ("o",)),
    "mixer.qkv_proj": Site(outputs=("qkv",)),
    "mixer.o_proj": Site(("attention",), ("o",)),
    "mixer.up_proj": Site(outputs=("up",)),
    "mixer.down_proj": Site(("activation",), ("down",)),
    "mixer.fc1_latent_proj": Site(outputs=("latent_down",)),
    "mixer.fc2_latent_proj": Site(("routed",), ("latent_up",)),
    "mixer.shared_experts.up_proj": Site(outputs=("up",)),
    "mixer.shared_experts.down_proj": Site(("activation",), ("down",)),
}
HEAD = dict.fromkeys(("norm", "norm_f"), Site(("input",), ("final_norm", "input")))
_WITH_POST_NORMS = {
    "post_attention_layernorm": Site(outputs=("post_attention_norm",)),
    "pre_feedforward_layernorm": LAYER["post_attention_layernorm"],
    "post_feedforward_layernorm": Site(outputs=("post_mlp_norm",)),
}


def variants(spec: ModelSpec) -> dict[str, Site]:
    found = dict(_WITH_POST_NORMS) if spec.post_norms else {}
    if spec.blocks(LatentAttention):  # With VLLM_MLA_DISABLE, it takes whole heads.
        found["self_attn.attn"] = Site()
    if spec.delta:
        for names in "qkvz", "ba":
            views = partial(_columns, [spec.delta.projected[name] for name in names])
            found[f"linear_attn.in_proj_{names}"] = Site(outputs=tuple(names), views=views)
    return found


def _columns(widths: list[int], result: Any) -> Sequence[Tensor]:
    """This rank's share of each part of a fused linear's result."""
    ranks = sum(widths) // result[0].shape[1]
    return result[0].split([width // ranks for width in widths], 1)
