"""Grouped-query attention."""

from collections.abc import Iterator
from functools import partial

from certify.core.spec import Attention
from harnesses.blocks.base import ELEMENT, Case, Shapes, Step, elementwise
from harnesses.models.architecture import read_architecture, rotary_table

SHORT_WINDOW = 100  # A sample's sequences may never reach the edge of the model's own.


def steps(block: Attention, norm: str) -> Iterator[Step]:
    """`attention` is the output projection's input, which every engine shows."""
    queries, keys = block.heads * block.head_size, block.kv_heads * block.head_size
    gate = {"attention_gate": queries} if block.gate else {}
    for name, columns in {"q": queries, **gate, "k": keys, "v": keys}.items():
        yield Step(name, "linear", norm, columns)
    last = ""
    for end, operator, used in ("_norm", "rms_norm", block.qk_norm), ("_rope", "rope", block.rope):
        if used:
            yield Step(f"q{end}", operator, f"q{last}", queries)
            yield Step(f"k{end}", operator, f"k{last}", keys)
            last = end
    yield Step(
        "attended" if block.gate else "attention", "attention", f"q{last} k{last} v", queries
    )
    if block.gate:
        yield Step("attention", "sigmoid_gate", "attended attention_gate", queries)
    yield Step("o", "row_parallel_linear", "attention")


def cases(block: Attention, shapes: Shapes) -> Iterator[Case]:
    size = block.head_size
    heads, kv_heads = block.heads // shapes.tp, max(1, block.kv_heads // shapes.tp)
    yield from shapes.columns((1 + block.gate) * heads * size, kv_heads * size, kv_heads * size)
    if block.qk_norm:
        yield shapes.norm(size)
    if block.rope:
        yield from rope_cases(block, shapes, size, heads, kv_heads)
    label = f"{heads} heads over {kv_heads}, of {size}{', with sinks' * block.sinks}"
    windows = sorted({min(block.window, SHORT_WINDOW), block.window}) if block.window else [None]
    for window in windows:
        shape = heads, kv_heads, size, window, block.scale, block.sinks
        own = f"{label}, window of {window}" if window else label
        yield Case("attention", own, shape, 4 * heads * size)
    if block.gate:
        yield elementwise("sigmoid_gate", heads * size, heads * size)
    yield shapes.row_parallel(heads * size)


def rope_cases(block: Attention, shapes: Shapes, size: int, *counts: int) -> Iterator[Case]:
    """For each count of heads, with the table of this block's layers."""
    assert block.rope is not None
    layer = next(index for index, blocks in enumerate(shapes.spec.layers) if block in blocks)
    table = partial(rotary_table, read_architecture(shapes.setup.model), layer=layer)
    ropes = shapes.spec.ropes
    which = f", table {ropes.index(block.rope) + 1}" if len(ropes) > 1 else ""
    for count in counts:
        label = f"{count} heads of {size}{which}"
        yield Case("rope", label, (count, table, size), ELEMENT * count * size)
