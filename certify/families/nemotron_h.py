"""Nemotron-H and Nemotron 3, whose layers are each one block: Mamba2, attention, MLP or MoE."""

import math
from typing import Any, Literal

from pydantic import AliasChoices, Field

from certify.core.spec import MLP, Attention, Block, Mamba2, ModelSpec, MoE, Names
from certify.families.base import TINY, Family, Size, present

NAMES = Names("backbone", "embeddings", "norm_f", (("norm", "mixer"),))
Kind = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
HYBRID = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "mamba_hidden_act": "silu",
    "mamba_ssm_cache_dtype": "float32",
    "mlp_hidden_act": "relu2",
    "n_group": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "tie_word_embeddings": False,
    "topk_group": 1,
}
TINY_HYBRID = {
    **HYBRID,
    **TINY,
    "num_hidden_layers": 8,
    "hybrid_override_pattern": "M*E-M*EM",  # Each half can be a pipeline stage.
    "chunk_size": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 20,
    "n_groups": 4,
    "ssm_state_size": 24,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 256,
}


def _key(default: Any, *spellings: str) -> Any:
    return Field(default, validation_alias=AliasChoices(*spellings))


class NemotronH(Family):
    layer_types: list[Kind] | None = _key(None, "layer_types", "layers_block_type")
    hybrid_override_pattern: str = Field("ME*-", pattern="^[-M*E]+$")
    hidden_size: Size = 4096
    vocab_size: Size = 131_072
    max_position_embeddings: Size = 4096
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = False
    residual_in_fp32: bool = False
    hidden_dropout: float = 0.0

    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    attention_bias: bool = False
    attention_dropout: float = 0.0
    sliding_window: int | None = None

    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = _key(8, "mamba_n_groups", "n_groups")
    conv_kernel: Size = _key(4, "mamba_d_conv", "conv_kernel")
    use_conv_bias: bool = _key(True, "mamba_conv_bias", "use_conv_bias")
    time_step_limit: tuple[float, float] | None = _key(None, "mamba_dt_limit", "time_step_limit")
    mamba_hidden_act: str = "silu"
    use_bias: bool = False

    intermediate_size: Size = 21_504
    mlp_hidden_act: str = "relu2"
    mlp_bias: bool = False

    n_routed_experts: int = _key(8, "num_local_experts", "n_routed_experts")
    num_experts_per_tok: int = 2
    moe_intermediate_size: int = 7688
    moe_shared_expert_intermediate_size: int = 7688
    moe_latent_size: int | None = None
    n_shared_experts: int = 1
    n_group: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    like = {"nemotron": "nemotron-3-nano"}
    presets = {
        "tiny-hybrid": TINY_HYBRID,
        "tiny-latent-experts": TINY_HYBRID | {"moe_latent_size": 96},
        "nemotron-3-nano": {
            **HYBRID,
            "num_hidden_layers": 52,
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            "hidden_size": 2688,
            "intermediate_size": 1856,
            "num_attention_heads": 32,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "vocab_size": 131_072,
            "max_position_embeddings": 262_144,
            "chunk_size": 128,
            "mamba_num_heads": 64,
            "mamba_head_dim": 64,
            "n_groups": 8,
            "ssm_state_size": 128,
            "n_routed_experts": 128,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
        },
    }

    def spec(self) -> ModelSpec:
        kinds = self._blocks()
        blocks = [kinds[kind] for kind in self.layer_types or self.hybrid_override_pattern]
        return ModelSpec(
            tuple((block,) for block in blocks),
            self.hidden_size,
            self.vocab_size,
            self.max_position_embeddings,
            self.layer_norm_epsilon,
            self.tie_word_embeddings,
            NAMES,
            undescribed=present(self._variants(kinds["moe"] in blocks)),
        )

    def _blocks(self) -> dict[str, Block]:
        """By the pattern's letters, and by each of Transformers' names."""
        states = self.n_groups, self.ssm_state_size, self.conv_kernel
        mamba = Mamba2(self.mamba_num_heads, self.mamba_head_dim, *states)
        heads = self.num_attention_heads
        sizes = heads, self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads
        # Its config may have `rope_theta`, but it applies no RoPE.
        attention = Attention(*sizes, rope=None)
        moe = MoE(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            "squared_relu",
            self.norm_topk_prob,
            router="sigmoid",
            scale=self.routed_scaling_factor,
            shared=MLP(self.moe_shared_expert_intermediate_size, "squared_relu"),
            latent=self.moe_latent_size,
        )
        return {
            **dict.fromkeys(("M", "mamba", "linear_attention"), mamba),
            **dict.fromkeys(("*", "attention", "full_attention"), attention),
            **dict.fromkeys(("-", "mlp"), MLP(self.intermediate_size, "squared_relu")),
            **dict.fromkeys(("E", "moe"), moe),
        }

    def _variants(self, routed: bool) -> dict[str, Any]:
        return {
            f"the activation {self.mlp_hidden_act!r}": self.mlp_hidden_act != "relu2",
            f"the activation {self.mamba_hidden_act!r} in Mamba": self.mamba_hidden_act != "silu",
            "dropout": self.attention_dropout or self.hidden_dropout,
            "a sliding_window": self.sliding_window,  # Only some engines follow it.
            "a float32 residual": self.residual_in_fp32,
            "a time_step_limit": self.time_step_limit not in (None, (0, math.inf)),
            "biased projections": self.use_bias or self.mlp_bias or self.attention_bias,
            "a convolution without a bias": not self.use_conv_bias,
            "tied embeddings": self.tie_word_embeddings,
            "routing by groups of experts": routed and self.n_group != 1,
            f"{self.n_shared_experts} shared experts": routed and self.n_shared_experts != 1,
        }
