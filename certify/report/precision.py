"""The precision audit: what each side's modules store and compute in."""

from collections.abc import Iterator

from certify.report.record import Record


class Formats(Record):
    """Such as "bf16" or "mxfp8". Where ranks disagree, theirs are joined by "+"."""

    stores: str
    computes: str | None  # None for a router, and for an MXFP8 module that never ran.


class ModuleGroup(Record):
    """One module of several layers, in which it is alike. None: that side did not report it."""

    module: str  # Megatron's path within a layer.
    layers: str  # Such as "0-1, 44-47".
    generation: Formats | None
    training: Formats | None
    differs: bool  # Between the sides, in either format.

    @property
    def place(self) -> str:
        return f"layer {self.layers}" if self.layers.isdecimal() else f"layers {self.layers}"


class PrecisionAudit(Record):
    modules: list[ModuleGroup]
    idle_matchers: dict[str, str] = {}  # A matcher of the recipe, and why it does not take effect.
    unapplied: dict[str, list[str]] = {}  # For a side, the modules that do not follow the recipe.

    def differences(self) -> Iterator[str]:
        """Storage alone moves no bit, so only the formats of computing count."""
        for group in self.modules:
            generation, training = (it and it.computes for it in (group.generation, group.training))
            if generation and training and generation != training:
                yield (
                    f"{group.module} of {group.place} computes in {generation} in generation, and "
                    f"in {training} in training"
                )

    def doubts(self) -> Iterator[str]:
        for role, paths in self.unapplied.items():
            yield f"{role} does not follow the recipe in {len(paths):,} modules, first {paths[0]}"
