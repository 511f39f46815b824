"""What a block's trace points and kernel cases are written in."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from certify.protocol import Setup

ELEMENT = 200  # A value that passes through memory costs about this many multiplications.


class Step(NamedTuple):
    """A trace point. A block's last one is added to the residual stream."""

    name: str
    operator: str
    reads: str  # The names of earlier points.
    columns: int | None = None  # As in `Point`.


@dataclass(frozen=True)
class Case:
    operator: str
    label: str
    shape: tuple[Any, ...]  # For the operator's sample inputs.
    work: int  # Roughly the floating-point operations of one row.


class Shapes:
    """One rank's cases of the operators that most blocks call."""

    def __init__(self, setup: Setup, fuses: bool) -> None:
        self.setup, self.fuses = setup, fuses
        self.spec, self.layout = setup.model.spec, setup.side.layout
        self.width, self.tp = self.spec.hidden_size, self.layout.tp

    def norm(self, width: int) -> Case:
        return elementwise("rms_norm", width, self.spec.norm_epsilon)

    def columns(self, *widths: int) -> list[Case]:
        """Linears with one input, which an engine may fuse."""
        return [
            Case("linear", f"{self.width} → {outer}", (self.width, outer), 2 * self.width * outer)
            for outer in ([sum(widths)] if self.fuses else widths)
        ]

    def row_parallel(self, inner: int) -> Case:
        shape = inner, self.width, self.setup.config.row_slices // self.tp
        return Case("row_parallel_linear", f"{inner} → {self.width}", shape, 2 * inner * self.width)


def elementwise(operator: str, width: int, *settings: Any) -> Case:
    return Case(operator, str(width), (width, *settings), ELEMENT * width)
