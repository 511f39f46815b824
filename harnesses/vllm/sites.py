"""Which modules of a vLLM model show which points, for tracing.

Past the first layer, a norm also adds the residual, and returns that sum beside its result.
"""

from harnesses.tracing.points import Site

# The fused experts count their calls within a pass.
_MIXTURE = Site(outputs=("moe",), rerun=False)

LAYER = {
    "input_layernorm": Site(("input",), ("attention_norm", "input")),
    "self_attn.qkv_proj": Site(outputs=("qkv",)),
    "self_attn.q_norm": Site(outputs=("q_norm",)),
    "self_attn.k_norm": Site(outputs=("k_norm",)),
    "self_attn.attn": Site(("q_rope", "k_rope", None)),
    "self_attn.o_proj": Site(("attention",), ("o",)),
    "post_attention_layernorm": Site(("residual",), ("mlp_norm", "residual")),
    "mlp.gate_up_proj": Site(outputs=("gate_up",)),
    "mlp.down_proj": Site(("activation",), ("down",)),
    "mlp.shared_experts.gate_up_proj": Site(outputs=("gate_up",)),
    "mlp.shared_experts.down_proj": Site(("activation",), ("down",)),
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
    "mixer.shared_experts.up_proj": Site(outputs=("up",)),
    "mixer.shared_experts.down_proj": Site(("activation",), ("down",)),
}
HEAD = dict.fromkeys(("norm", "norm_f"), Site(("input",), ("final_norm", "input")))
