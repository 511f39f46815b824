"""Which modules of an SGLang model show which points, for tracing.

Past the first layer, a norm also adds the residual, and returns that sum beside its result. Under
tensor parallelism, a block returns its rank's share of a sum: only `whole_sum` marks the total.
"""

from harnesses.tracing.points import Site

# The fused experts count their calls within a pass.
_MIXTURE = Site(outputs=("moe",), rerun=False, needs="whole_sum")

LAYER = {
    "input_layernorm": Site(("input",), ("attention_norm", "input")),
    "self_attn.qkv_proj": Site(outputs=("qkv",)),
    "self_attn.q_norm": Site(outputs=("q_norm",)),
    "self_attn.k_norm": Site(outputs=("k_norm",)),
    "self_attn.attn": Site(("q_rope", "k_rope", None)),
    "self_attn.o_proj": Site(("attention",), ("o",), needs="whole_sum"),
    "post_attention_layernorm": Site(("residual",), ("mlp_norm", "residual")),
    "mlp.gate_up_proj": Site(outputs=("gate_up",)),
    "mlp.down_proj": Site(("activation",), ("down",), needs="whole_sum"),
    "mlp": _MIXTURE,
    "block_sparse_moe": _MIXTURE,
}
HEAD = {"norm": Site(("input",), ("final_norm", "input"))}
