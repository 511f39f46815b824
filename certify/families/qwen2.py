"""Qwen2 and Qwen2.5, whose queries, keys and values have biases."""

from typing import Any

from certify.core.spec import Attention
from certify.families.base import Size, Transformer


class Qwen2(Transformer):
    intermediate_size: Size = 22_016
    num_key_value_heads: Size | None = 32
    vocab_size: Size = 151_936
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # The layers before this one have no window.
    layer_types: list[str] | None = None

    def attention(self, **variants: Any) -> Attention:
        return super().attention(**{"qkv_bias": True} | variants)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window and self.slides(layer) else None

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return layer >= self.max_window_layers
        return "sliding_attention" in self.layer_types[layer : layer + 1]
