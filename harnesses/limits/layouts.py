"""The layouts of an inference engine, whose experts lie on its tensor-parallel ranks."""

from certify.protocol import Setup, UsageError


def check_layout(setup: Setup, engine: str) -> None:
    layout, spec = setup.side.layout, setup.model.spec
    experts = spec.experts
    if not experts and layout.ep * layout.etp > 1:
        raise UsageError("The model has no experts. Leave generation.layout.ep and etp at 1.")
    if experts and sorted((layout.ep, layout.etp)) != [1, layout.tp]:
        size = max(layout.tp, layout.ep, layout.etp)
        raise UsageError(
            f"{engine} spreads experts over its tensor-parallel ranks, but generation.layout has "
            f"tp={layout.tp}, ep={layout.ep} and etp={layout.etp}. Set tp={size}, and either "
            f"ep={size} or etp={size}."
        )
    if experts % layout.ep:
        raise UsageError(
            f"generation.layout.ep={layout.ep} does not divide the model's {experts} experts. "
            "Use a divisor."
        )
    if (heads := spec.attention.heads) % layout.tp:
        raise UsageError(
            f"generation.layout.tp={layout.tp} does not divide the model's {heads} heads. "
            "Use a divisor."
        )
    if layout.pp > len(spec.layers):
        raise UsageError(
            f"generation.layout.pp={layout.pp} is more than the model's "
            f"{len(spec.layers)} layers. Use fewer stages."
        )
