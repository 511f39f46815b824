"""Mistral: Llama's blocks, with one sliding window in every layer."""

from typing import Any

from certify.families.base import TINY, Size, Transformer


class Mistral(Transformer):
    intermediate_size: Size = 14_336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: int | None = 4096
    layer_types: Any = None
    llama_4_scaling: Any = None

    presets = {
        "tiny-mistral": {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            **TINY,
            "sliding_window": 100,  # Its edge lies on no boundary of a block or a page.
        }
    }

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def variants(self) -> dict[str, Any]:
        """vLLM follows these keys, and Transformers' Mistral does not."""
        return super().variants() | {
            "layer_types": self.layer_types and self.sliding_window,
            "llama_4_scaling": self.llama_4_scaling,
        }
