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

    def attention(self, **variants: Any) -> Attention:
        width = self.sliding_window or self.max_position_embeddings
        window = width if self.use_sliding_window else None
        return super().attention(**{"qkv_bias": True, "window": window} | variants)
