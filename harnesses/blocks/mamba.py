"""Mamba2."""

from collections.abc import Iterator

from certify.core.spec import Mamba2
from harnesses.blocks.base import Case, Shapes, Step, elementwise


def steps(block: Mamba2, norm: str) -> Iterator[Step]:
    widths = block.projected
    yield from (Step(name, "linear", norm, width) for name, width in widths.items())
    yield from (Step(f"{name}_conv", "causal_conv", name, widths[name]) for name in "xbc")
    yield Step("scan", "mamba_scan", "x_conv b_conv c_conv dt", widths["x"])
    yield Step("gated_norm", "gated_rms_norm", "scan z", widths["x"])
    yield Step("o", "row_parallel_linear", "gated_norm")


def cases(block: Mamba2, shapes: Shapes) -> Iterator[Case]:
    heads, groups, size = block.heads // shapes.tp, block.groups // shapes.tp, block.state_size
    inner = heads * block.head_size
    channels = inner + 2 * groups * size
    yield from shapes.columns(inner + channels + heads)
    yield elementwise("causal_conv", channels, block.taps)
    label = f"{heads} heads of {block.head_size} × {size}"
    yield Case("mamba_scan", label, (heads, block.head_size, groups, size), 100 * inner * size)
    yield elementwise("gated_rms_norm", inner, groups, shapes.spec.norm_epsilon)
    yield shapes.row_parallel(inner)
