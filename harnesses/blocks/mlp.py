"""A dense MLP, or a shared expert."""

from collections.abc import Iterator

from certify.core.spec import MLP
from harnesses.blocks.base import Case, Shapes, Step, elementwise

PROJECTIONS = {
    **dict.fromkeys(("swiglu", "geglu", "clamped_swiglu"), ("gate", "up")),
    "squared_relu": ("up",),
}


def steps(block: MLP, norm: str) -> Iterator[Step]:
    names = PROJECTIONS[block.activation]
    yield from (Step(name, "linear", norm, block.width) for name in names)
    yield Step("activation", block.activation, " ".join(names), block.width)
    yield Step("down", "row_parallel_linear", "activation")


def cases(block: MLP, shapes: Shapes) -> Iterator[Case]:
    inner = block.width // shapes.tp
    yield from shapes.columns(*(inner for _ in PROJECTIONS[block.activation]))
    yield elementwise(block.activation, inner)
    yield shapes.row_parallel(inner)
