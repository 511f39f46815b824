"""Gemma 3's text model: norms before and after each block, GeGLU, and RoPE by type of layer."""

from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveFloat

from certify.core.spec import MLP, Attention, Block, ModelSpec, Names
from certify.families.base import TINY, Size, Transformer, layer_type

NAMES = Names(
    blocks=(("input_layernorm", "self_attn"), ("pre_feedforward_layernorm", "mlp")),
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)


class Gemma3(Transformer):
    num_hidden_layers: Size = Field(26, le=10_000)
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    rope_theta: float | None = 1_000_000.0
    rope_local_base_freq: float = 10_000.0
    sliding_window: int | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[str] | None = None
    final_logit_softcapping: float | None = None
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = False

    presets = {
        "tiny-gemma": {
            "architectures": ["Gemma3ForCausalLM"],
            "model_type": "gemma3_text",
            **TINY,
            "query_pre_attn_scalar": 48,
            "sliding_window": 40,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        }
    }

    def attention(self, **variants: Any) -> Attention:
        bias, scale = self.attention_bias, self.query_pre_attn_scalar**-0.5
        return super().attention(qk_norm=True, qkv_bias=bias, output_bias=bias, scale=scale)

    def rope_settings(self) -> dict[str, Any]:
        own = self._rope_of("full_attention") | (self.rope_scaling or {})
        return {"rope_theta": self.rope_theta} | own

    def mixer(self, layer: int) -> Block:
        if not self._slides(layer):
            return self.attention()
        local = {"rope_theta": self.rope_local_base_freq} | self._rope_of("sliding_attention")
        return replace(self.attention(), rope=self.rope(local), window=self.sliding_window)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self._slides(layer) else None

    def feed_forward(self, layer: int) -> Block:
        return MLP(self.intermediate_size, "geglu")

    def spec(self) -> ModelSpec:
        scale = self.hidden_size**0.5
        return replace(super().spec(), names=NAMES, norm_offset=True, embedding_scale=scale)

    def variants(self) -> dict[str, Any]:
        activation = self.hidden_activation
        return super().variants() | {
            f"the activation {self.hidden_act!r}": False,  # Gemma does not read that key.
            f"the activation {activation!r}": activation != "gelu_pytorch_tanh",
            "soft-capped logits": self.final_logit_softcapping or self.attn_logit_softcapping,
            "bidirectional attention": self.use_bidirectional_attention,
            "sliding_window=null": self.sliding_window is None,
        }

    def _slides(self, layer: int) -> bool:
        usual = "sliding_attention"
        return layer_type(self.layer_types, layer, usual, self.sliding_window_pattern) == usual

    def _rope_of(self, kind: str) -> dict[str, Any]:
        return (self.rope_parameters or {}).get(kind) or {}
