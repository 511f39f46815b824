"""slime's trainer builds its model from flags, and its engine from config.json."""

from contextlib import suppress
from typing import Any

from certify.core.errors import UsageError
from certify.core.schema import ModelChoice
from certify.core.spec import LatentAttention, ModelSpec
from certify.core.wording import spelt
from certify.frameworks.common.draft import Draft
from certify.frameworks.common.recipe import KeyReader
from certify.inputs.model import known_model

SOURCE = "slime builds its trainer from Megatron's flags"
SHAPE = tuple(
    """
    *_lora_rank *_head_dim add_qkv_bias apply_layernorm_1p attention_output_gate disable_bias_linear
    ffn_hidden_size group_query_attention hidden_size kv_channels make_vocab_size_divisible_by
    max_position_embeddings moe_ffn_hidden_size moe_layer_freq moe_router_enable_expert_bias
    moe_router_group_topk moe_router_num_groups moe_router_pre_softmax moe_router_score_function
    moe_router_topk moe_router_topk_scaling_factor moe_shared_expert_gate
    moe_shared_expert_intermediate_size mscale* multi_latent_attention no_position_embedding
    norm_epsilon normalization num_attention_heads num_experts num_layers num_query_groups
    padded_vocab_size position_embedding_type post_*_layernorm qk_layernorm rope_* rotary_*
    seq_length squared_relu swiglu untie_embeddings_and_output_weights use_gated_attention
    use_rope_scaling use_rotary_position_embeddings vocab_size
    """.split()  # noqa: SIM905
)


def read_shape(draft: Draft, flags: KeyReader) -> None:
    given = flags.given(flags.matching(SHAPE))
    if not given:
        return
    names = ", ".join(it.key for it in given.values())
    draft.notes.append(f"the model's config.json stands in for {names}")
    for name, value in _described(draft).items():
        if (setting := given.get(name)) and setting.value != value:
            problem = f"Generation builds its model from config.json, which means {spelt(value)}."
            fix = draft.recipe.fix(setting.key, value)
            draft.obstacle(setting, problem, fix, SOURCE)


def _described(draft: Draft) -> dict[str, Any]:
    """The flags for the recipe's own model, if this machine has it."""
    name = draft.settings["model.name"]
    if not (draft.overridden("model.name") or name.place.startswith("Override")):
        with suppress(UsageError):  # That is reported as a refusal.
            model = known_model(ModelChoice(name=str(name.value)))
            if model and model.folder and model.spec.has_blocks:
                return _flags(model.spec)
    return {}


def _flags(spec: ModelSpec) -> dict[str, Any]:
    attention = spec.attention
    flags: dict[str, Any] = {
        "num_layers": len(spec.layers),
        "hidden_size": spec.hidden_size,
        "norm_epsilon": spec.norm_epsilon,
        "untie_embeddings_and_output_weights": not spec.tied,
        "num_attention_heads": attention.heads,
        "num_query_groups": attention.kv_heads,
        "kv_channels": attention.head_size,
        "qk_layernorm": attention.qk_norm,
        "add_qkv_bias": attention.qkv_bias,
    }
    if isinstance(attention, LatentAttention):
        del flags["kv_channels"], flags["num_query_groups"]
        flags |= {
            "qk_layernorm": True,  # Of the latents.
            "q_lora_rank": attention.query_rank,
            "kv_lora_rank": attention.latent,
            "qk_head_dim": attention.nope_size,
            "qk_pos_emb_head_dim": attention.rope_size,
            "v_head_dim": attention.value_size,
        }
    if (rope := spec.rope) and len(spec.ropes) == 1:
        flags["rotary_base"] = int(rope.theta)
    if mlp := spec.mlp:
        flags["ffn_hidden_size"] = mlp.width
    if moe := spec.moe:
        flags |= {
            "num_experts": moe.experts,
            "moe_ffn_hidden_size": moe.width,
            "moe_router_topk": moe.top_k,
            "moe_router_score_function": moe.router,
            "moe_router_topk_scaling_factor": moe.scale,
        }
        if moe.router == "softmax":
            flags["moe_router_pre_softmax"] = not moe.normalize
    return flags
