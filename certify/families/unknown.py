"""Any other causal language model: only its sizes, and no blocks."""

from typing import Annotated

from pydantic import AliasChoices, Field

from certify.core.spec import ModelSpec
from certify.families.base import Family, Size

# The keys under which Transformers' configs give each size.
LAYERS = "num_hidden_layers", "n_layer", "n_layers", "num_layers"
WIDTH = "hidden_size", "n_embd", "d_model"
CONTEXT = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"


class Unknown(Family):
    """A file may leave a size to its class, so a worker reads them again from Transformers."""

    model_type: str
    layers: Annotated[Size, Field(le=10_000)] = Field(32, validation_alias=AliasChoices(*LAYERS))
    width: Size = Field(4096, validation_alias=AliasChoices(*WIDTH))
    context: Size | None = Field(None, validation_alias=AliasChoices(*CONTEXT))
    vocab_size: Size = 32_000

    def spec(self) -> ModelSpec:
        return ModelSpec(
            ((),) * self.layers,
            self.width,
            self.vocab_size,
            self.context or 2048,
            norm_epsilon=0.0,
            tied=False,
            undescribed=(self.origin(),),
        )

    def origin(self) -> str:
        return f"model_type {self.model_type!r}"


class OwnCode(Unknown):
    """Whatever its `model_type`, a checkpoint's own code may compute anything."""

    def origin(self) -> str:
        return "a checkpoint's own code (model.trust_remote_code)"
