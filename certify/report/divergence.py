"""Where and when the two sides part."""

from certify.report.record import Record


class Divergence(Record):
    layer: int | None
    operator: str
    tensor: str | None = None  # Where the operator is "refit".
