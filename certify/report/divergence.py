"""Where and when the two sides part."""

from collections.abc import Iterator
from typing import Literal

from certify.report.record import Record

UNKNOWN = "unknown"
Role = Literal["generation", "training"]


class Divergence(Record):
    layer: int | None  # None outside the decoder's layers.
    # A name of `kernels:`, or "embedding", "residual", "refit", "prefix_cache" or "unknown".
    operator: str
    tensor: str | None = None  # Where the operator is "refit".
    modules: dict[Role, str] = {}  # Its path in each side's model.
    fused: list[str] = []  # The operators that could not be told apart, if there are several.
    scenario: str | None = None
    request: int | None = None
    position: int | None = None
    rows_compared: int = 0  # At that operator, with equal inputs.
    rows_differing: int = 0
    inconsistent: list[Role] | None = None  # The sides that disagree with themselves.
    trigger: str | None = None
    vanished: bool = False  # The observed replay showed no difference.
    notes: list[str] = []
    inputs: dict[Role, str] = {}  # Files of the run's folder, which the signature does not cover.
    standalone: Role | None = None  # That side's saved call shows the fault without the model.
    reproduce: str | None = None  # A command, with DIR for the run's folder.

    def describe(self, folder: str = "DIR") -> Iterator[tuple[str, str]]:
        """Labelled lines, for all that is known besides the operator and the layer."""
        if self.fused:
            yield "seen as one", ", ".join(self.fused)
        for path in dict.fromkeys(self.modules.values()):
            roles = [role for role, own in self.modules.items() if own == path]
            yield "module", path if len(roles) == 2 else f"{path} ({roles[0]})"
        if self.scenario is not None:
            row = f", request {self.request}, position {self.position}"
            yield "scenario", self.scenario + row * (self.request is not None)
        if self.rows_compared:
            yield (
                "rows",
                f"{self.rows_differing:,} of {self.rows_compared:,} differ on equal inputs",
            )
        if self.inconsistent is not None:
            sides = [f"{role} disagrees with itself" for role in self.inconsistent]
            yield "sides", "; ".join(sides) or "each is consistent alone"
        if self.trigger:
            yield "trigger", self.trigger
        yield from (("note", note) for note in self.notes)
        yield from (("inputs", f"{folder}/{file}") for file in self.inputs.values())
        if self.reproduce:
            yield "reproduce", self.reproduce.replace("DIR", folder)
