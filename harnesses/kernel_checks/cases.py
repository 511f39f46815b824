"""The calls that one rank of a side makes for a model: each operator, at each of its shapes."""

from collections.abc import Iterator

from certify.protocol import Setup
from harnesses.blocks import BLOCKS
from harnesses.blocks.base import Case, Shapes, elementwise
from harnesses.kernels import OPERATORS


def model_cases(setup: Setup, fuses: bool) -> list[Case]:
    distinct = {(case.operator, case.label): case for case in _cases(Shapes(setup, fuses))}
    return sorted(distinct.values(), key=lambda case: OPERATORS.index(case.operator))


def _cases(shapes: Shapes) -> Iterator[Case]:
    vocabulary = shapes.spec.vocab_size
    yield shapes.norm(shapes.width)
    blocks = {repr(block): block for layer in shapes.spec.layers for block in layer}
    for block in sorted(blocks.values(), key=lambda it: list(BLOCKS).index(type(it))):
        yield from BLOCKS[type(block)].cases(block, shapes)
    yield from shapes.columns(-(-vocabulary // shapes.tp))
    yield elementwise("logprobs", vocabulary, False)
    yield Case("logprobs", f"{vocabulary}, truncated", (vocabulary, True), 5000 * vocabulary)
