"""Which modules of a Megatron model show which points, for tracing.

The paths are the same for local, Transformer Engine and `inference_optimized` layers. The last two
fuse a norm into the linear after it, and leave an identity in the norm's place.
"""

from certify.core.spec import LatentAttention, ModelSpec
from harnesses.megatron.compat.mamba import projects_batch_first
from harnesses.tracing.points import Site

LAYER = {
    "input_layernorm": Site(("input",), ("attention_norm",), needs="weight"),
    "self_attention.linear_qkv": Site(outputs=("grouped_qkv",)),
    "self_attention.q_layernorm": Site(outputs=("q_norm",)),
    "self_attention.k_layernorm": Site(outputs=("k_norm",)),
    "self_attention.linear_proj": Site(("attention",), ("o",)),
    "pre_mlp_layernorm": Site(("residual",), ("mlp_norm",), needs="weight"),
    "mlp.linear_fc1": Site(outputs=("gate_up",)),
    "mlp.linear_fc2": Site(("activation",), ("down",)),
    "mlp.router": Site(outputs=("route",)),
    # Its dispatcher keeps state for the pass in progress.
    "mlp": Site(outputs=("moe",), rerun=False),
    "mlp.shared_experts.linear_fc1": Site(outputs=("gate_up",)),
    "mlp.shared_experts.linear_fc2": Site(("activation",), ("down",)),
    "mlp.fc1_latent_proj": Site(outputs=("latent_down",)),
    "mlp.fc2_latent_proj": Site(("routed",), ("latent_up",)),
    # Latent attention.
    "self_attention.linear_q_down_proj": Site(outputs=("q_a",)),
    "self_attention.linear_q_up_proj": Site(outputs=("q",)),
    "self_attention.linear_q_proj": Site(outputs=("q",)),
    "self_attention.linear_kv_down_proj": Site(outputs=("kv_a",)),
    "self_attention.kv_layernorm": Site(outputs=("kv_a_norm",), needs="weight"),
    # The delta rule.
    "self_attention.in_proj": Site(outputs=("projected",)),
    "self_attention.out_proj": Site(("gated_norm",), ("o",)),
    # What only a hybrid has.
    "norm": Site(("input",), ("norm",), needs="weight"),
    "mixer.in_proj": Site(outputs=("projected",), transposed=projects_batch_first),
    "mixer.out_proj": Site(("gated_norm",), ("o",), transposed=projects_batch_first),
}
HEAD = dict.fromkeys(("final_layernorm", "final_norm"), Site(("input",), ("final_norm",)))


def variants(spec: ModelSpec) -> dict[str, Site]:
    latent = Site(outputs=("q_a_norm",), needs="weight")
    return {"self_attention.q_layernorm": latent} if spec.blocks(LatentAttention) else {}
