"""What every engine refuses of a model."""

from certify.core.spec import Attention, ModelSpec
from certify.protocol import Model, UsageError

# The other kinds change their frequencies with the longest sequence in the batch.
STATIC_ROPE = ("default", "linear", "llama3", "yarn")


def check_layers(model: Model) -> None:
    """The engines count a sequence's tokens in an attention layer's cache."""
    spec = model.spec
    if spec.single_blocks and not (spec.mamba and spec.blocks(Attention)):
        raise UsageError(
            f"{model.name} has the layers {layer_names(spec)}, but a hybrid needs both Mamba and "
            "attention. Raise model.layers."
        )


def layer_names(spec: ModelSpec, layers: slice = slice(None)) -> str:
    return ", ".join(type(block).__name__ for layer in spec.layers[layers] for block in layer)


def gaps(spec: ModelSpec) -> list[str]:
    """What the model needs that neither the invariant kernels nor our Megatron models have."""
    return [*spec.undescribed, *["latent experts"] * bool(spec.moe and spec.moe.latent)]


def check_invariant(spec: ModelSpec) -> None:
    spec.require_blocks("The invariant stack")
    missing = gaps(spec)
    if spec.rope and spec.rope.kind not in STATIC_ROPE:
        missing.append(f"RoPE of type {spec.rope.kind!r}")
    if missing:
        raise UsageError(
            f"The model uses {' and '.join(missing)}, which the invariant stack does not cover. "
            "Use another model or stack."
        )


def check_tensor_parallel(key: str, ranks: int, spec: ModelSpec) -> None:
    """A rank takes whole groups of Mamba heads, and its share of the shared expert."""
    shared = spec.moe.shared if spec.moe else None
    sizes = {
        "groups of Mamba heads": spec.mamba.groups if spec.mamba else 0,
        "channels in the shared expert": shared.width if shared else 0,
    }
    for what, size in sizes.items():
        if size % ranks:
            raise UsageError(
                f"{key}={ranks} does not divide the model's {size} {what}. Use a divisor."
            )
