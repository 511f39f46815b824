"""Llama, and the models that take its config, such as SmolLM2."""

from typing import Any

from certify.core.spec import MLP, Attention, Block
from certify.families.base import Transformer


class Llama(Transformer):
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, **variants: Any) -> Attention:
        return super().attention(qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def feed_forward(self, layer: int) -> Block:
        return MLP(self.intermediate_size, "swiglu", self.mlp_bias)
