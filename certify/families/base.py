"""What families share. Their fields are the keys of config.json, with Transformers' defaults."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from certify.core.spec import MLP, Attention, Block, ModelSpec, Rope

Size = Annotated[int, Field(gt=0, strict=True)]
# No weight is square and heads × head_dim is not the hidden size, so a mixed-up axis shows.
TINY = {
    "num_hidden_layers": 4,
    "hidden_size": 192,
    "intermediate_size": 448,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "vocab_size": 1000,
    "max_position_embeddings": 8192,
}


class Family(BaseModel):
    model_config = ConfigDict(defer_build=True)
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    like: ClassVar[dict[str, str]] = {}  # A word of its models' names, and a preset like them.

    @abstractmethod
    def spec(self) -> ModelSpec: ...


class Transformer(Family):
    """Each layer has attention with RoPE, and then SwiGLU."""

    num_hidden_layers: Annotated[Size, Field(le=10_000)] = 32
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    vocab_size: Size = 32_000
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"
    attention_dropout: float | None = 0.0
    rope_parameters: dict[str, Any] | None = None
    # Older files say the same under these keys.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float | None = 10_000.0
    partial_rotary_factor: float | None = None

    def attention(self, **variants: Any) -> Attention:
        heads, rope = self.num_attention_heads, self.rope(self.rope_settings())
        size = self.head_dim or self.hidden_size // heads
        return Attention(heads, self.num_key_value_heads or heads, size, rope, **variants)

    def rope_settings(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta} | (self.rope_scaling or self.rope_parameters or {})

    def rope(self, settings: dict[str, Any]) -> Rope:
        rest = dict(settings)
        kind, theta = rest.pop("rope_type", rest.pop("type", "default")), rest.pop("rope_theta")
        fraction = rest.pop("partial_rotary_factor", self.partial_rotary_factor) or 1.0
        return Rope(kind, theta, rest, fraction)

    def mixer(self, layer: int) -> Block:
        return replace(self.attention(), window=self.window(layer))

    def window(self, layer: int) -> int | None:
        return None

    def feed_forward(self, layer: int) -> Block:
        return MLP(self.intermediate_size, "swiglu")

    def spec(self) -> ModelSpec:
        return ModelSpec(
            tuple((self.mixer(n), self.feed_forward(n)) for n in range(self.num_hidden_layers)),
            self.hidden_size,
            self.vocab_size,
            self.max_position_embeddings,
            self.rms_norm_eps,
            self.tie_word_embeddings,
            undescribed=present(self.variants()),
        )

    def variants(self) -> dict[str, Any]:
        """What a spec cannot say, and whether this config asks for it."""
        rotated = self.rope_settings().get("partial_rotary_factor", self.partial_rotary_factor)
        windows = map(self.window, range(self.num_hidden_layers))
        return {
            f"the activation {self.hidden_act!r}": self.hidden_act not in ("silu", "swish"),
            "attention dropout": self.attention_dropout,
            "partial RoPE": rotated not in (None, 1),
            "a sliding_window below 1": any(it is not None and it < 1 for it in windows),
        }


def layer_type(types: list[str] | None, layer: int, usual: str, every: int) -> str:
    """Where a config lists no types, one layer in `every` has full attention."""
    if types is not None and layer < len(types):
        return types[layer]
    return usual if (layer + 1) % every else "full_attention"


def present(variants: dict[str, Any]) -> tuple[str, ...]:
    return tuple(name for name, asked in variants.items() if asked)
