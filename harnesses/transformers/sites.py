"""Which modules of a Transformers model show which points, for tracing."""

from harnesses.tracing.points import Site

LAYER = {
    "input_layernorm": Site(("input",), ("attention_norm",)),
    "self_attn.q_proj": Site(outputs=("q",)),
    "self_attn.k_proj": Site(outputs=("k",)),
    "self_attn.v_proj": Site(outputs=("v",)),
    "self_attn.q_norm": Site(outputs=("q_norm",)),
    "self_attn.k_norm": Site(outputs=("k_norm",)),
    "self_attn.o_proj": Site(("attention",), ("o",)),
    "post_attention_layernorm": Site(("residual",), ("mlp_norm",)),
    "mlp.gate_proj": Site(outputs=("gate",)),
    "mlp.up_proj": Site(outputs=("up",)),
    "mlp.down_proj": Site(("activation",), ("down",)),
    "mlp.gate": Site(outputs=("route",)),
    "mlp": Site(outputs=("moe",), needs="experts"),
    "mlp.shared_experts.gate_proj": Site(outputs=("gate",)),
    "mlp.shared_experts.up_proj": Site(outputs=("up",)),
    "mlp.shared_experts.down_proj": Site(("activation",), ("down",)),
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
