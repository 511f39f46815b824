"""Where and when the two sides part."""

from typing import Literal

from certify.report.record import Record

UNKNOWN = "unknown"
ROUTING = "routing, if the model has experts"  # Not covered, for an unknown family alone.
REPRODUCE = "certify explain DIR --reproduce"
Role = Literal["generation", "training"]


class Divergence(Record):
    layer: int | None  # None outside the decoder's layers.
    # A name of `kernels:`, or "embedding", "residual", "refit", "prefix_cache" or "unknown".
    # For an unknown family, also a module's path within its layer.
    operator: str
    tensor: str | None = None  # Where the operator is "refit".
    modules: dict[Role, str] = {}  # Its path in each side's model.
    fused: list[str] = []  # The operators that could not be told apart, if there are several.
    scenario: str | None = None
    request: int | None = None
    position: int | None = None
    rows_compared: int = 0  # At that operator, with equal inputs.
    rows_differing: int = 0
    spread: list[float] = []  # The share of the traced rows that differ after each layer.
    inconsistent: list[Role] | None = None  # The sides that disagree with themselves.
    trigger: str | None = None
    vanished: bool = False  # The observed replay showed no difference.
    notes: list[str] = []
    inputs: dict[Role, str] = {}  # Files of the run's folder, which the signature does not cover.
    standalone: Role | None = None  # That side's saved call shows the fault without the model.
    reproduce: str | None = None  # A command, with DIR for the run's folder.
