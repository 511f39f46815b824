"""Mistral. With `sliding_window: null`, its blocks are Llama's."""

from typing import Any

from certify.core.spec import Attention
from certify.families.base import Size, Transformer


class Mistral(Transformer):
    intermediate_size: Size = 14_336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: int | None = 4096
    llama_4_scaling: Any = None

    def attention(self, **variants: Any) -> Attention:
        return super().attention(window=self.sliding_window)

    def variants(self) -> dict[str, Any]:
        """vLLM scales queries by their position under this key, and Transformers does not."""
        return super().variants() | {"llama_4_scaling": self.llama_4_scaling}
