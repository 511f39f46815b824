"""Grouped-query attention."""

from collections.abc import Iterator
from functools import partial

from certify.core.spec import Attention
from harnesses.blocks.base import ELEMENT, Case, Shapes, Step
from harnesses.models.architecture import read_architecture, rotary_table

SHORT_WINDOW = 100  # A sample's sequences may never reach the edge of the model's own.


def steps(block: Attention, norm: str) -> Iterator[Step]:
    queries, keys = block.heads * block.head_size, block.kv_heads * block.head_size
    for name, columns in ("q", queries), ("k", keys), ("v", keys):
        yield Step(name, "linear", norm, columns)
    last = ""
    for end, operator, used in ("_norm", "rms_norm", block.qk_norm), ("_rope", "rope", block.rope):
        if used:
            yield Step(f"q{end}", operator, f"q{last}", queries)
            yield Step(f"k{end}", operator, f"k{last}", keys)
            last = end
    yield Step("attention", "attention", f"q{last} k{last} v", queries)
    yield Step("o", "row_parallel_linear", "attention")


def cases(block: Attention, shapes: Shapes) -> Iterator[Case]:
    size = block.head_size
    heads, kv_heads = block.heads // shapes.tp, max(1, block.kv_heads // shapes.tp)
    yield from shapes.columns(heads * size, kv_heads * size, kv_heads * size)
    if block.qk_norm:
        yield shapes.norm(size)
    if block.rope:
        table = partial(rotary_table, read_architecture(shapes.setup.model))
        for count in heads, kv_heads:
            label = f"{count} heads of {size}"
            yield Case("rope", label, (count, table, size), ELEMENT * count * size)
    label, work = f"{heads} heads over {kv_heads}, of {size}", 4 * heads * size
    if block.window is None:
        yield Case("attention", label, (heads, kv_heads, size), work)
    else:
        for window in sorted({min(block.window, SHORT_WINDOW), block.window}):
            shape = heads, kv_heads, size, window
            yield Case("attention", f"{label}, window of {window}", shape, work)
    yield shapes.row_parallel(heads * size)
