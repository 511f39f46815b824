"""Where the two sides part, in words."""

from collections.abc import Iterator

from certify.report.divergence import Divergence
from certify.views.page import Bars, Row


def operator_place(divergence: Divergence) -> str:
    layer = "" if divergence.layer is None else f" in layer {divergence.layer}"
    return divergence.operator + layer + (f" ({divergence.tensor})" if divergence.tensor else "")


def divergence_rows(divergence: Divergence | None) -> Iterator[Row]:
    if divergence is not None:
        yield "operator", operator_place(divergence)


def divergence_figures(divergence: Divergence | None) -> Iterator[Bars]:
    yield from ()
