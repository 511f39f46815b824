"""What every engine refuses of a model."""

from collections.abc import Collection

from certify.core.spec import Attention, ModelSpec
from certify.protocol import Model, UsageError

# The other kinds change their frequencies with the longest sequence in the batch.
STATIC_ROPE = ("default", "linear", "llama3", "yarn")


def check_layers(model: Model) -> None:
    """The engines count a sequence's tokens in an attention layer's cache."""
    spec = model.spec
    if (spec.single_blocks or spec.delta) and not (spec.recurrent and spec.blocks(Attention)):
        kind = "the delta rule" if spec.delta else "Mamba"
        raise UsageError(
            f"{model.name} has the layers {layer_names(spec)}, but a hybrid needs both {kind} and "
            "attention. Raise model.layers."
        )


def layer_names(spec: ModelSpec, layers: slice = slice(None)) -> str:
    return ", ".join(type(block).__name__ for layer in spec.layers[layers] for block in layer)


def gaps(spec: ModelSpec, covers: Collection[str] = ()) -> list[str]:
    """What the model needs and an engine lacks, if it `covers` these of `ModelSpec.needs`."""
    return [*spec.undescribed, *(need for need in spec.needs if need not in covers)]


def check_invariant(spec: ModelSpec, covers: Collection[str] = ()) -> None:
    spec.require_blocks("The invariant stack")
    missing = gaps(spec, covers)
    missing += [f"RoPE of type {it.kind!r}" for it in spec.ropes if it.kind not in STATIC_ROPE]
    if missing:
        raise UsageError(
            f"The model uses {' and '.join(missing)}, which the invariant stack does not cover. "
            "Use another model or stack."
        )


def check_tensor_parallel(key: str, ranks: int, spec: ModelSpec) -> None:
    """A rank takes whole groups of recurrent heads, and its share of the shared expert."""
    shared = spec.moe.shared if spec.moe else None
    sizes = {
        "groups of Mamba heads": spec.mamba.groups if spec.mamba else 0,
        "key heads of the delta rule": spec.delta.key_heads if spec.delta else 0,
        "channels in the shared expert": shared.width if shared else 0,
    }
    for what, size in sizes.items():
        if size % ranks:
            raise UsageError(
                f"{key}={ranks} does not divide the model's {size} {what}. Use a divisor."
            )
