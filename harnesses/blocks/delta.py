"""The gated delta rule."""

from collections.abc import Iterator

from certify.core.spec import DeltaRule
from harnesses.blocks.base import ELEMENT, Case, Shapes, Step


def steps(block: DeltaRule, norm: str) -> Iterator[Step]:
    widths = block.projected
    yield from (Step(name, "linear", norm, width) for name, width in widths.items())
    yield from (Step(f"{name}_conv", "causal_conv", name, widths[name]) for name in "qkv")
    yield Step("scan", "delta_rule", "q_conv k_conv v_conv a b", widths["v"])
    yield Step("gated_norm", "gated_rms_norm", "scan z", widths["v"])
    yield Step("o", "row_parallel_linear", "gated_norm")


def cases(block: DeltaRule, shapes: Shapes) -> Iterator[Case]:
    heads, groups = block.value_heads // shapes.tp, block.key_heads // shapes.tp
    width, size = block.value_size, block.key_size
    inner = heads * width
    channels = inner + 2 * groups * size
    yield from shapes.columns(channels, inner)
    yield from shapes.columns(heads, heads)
    yield Case(
        "causal_conv", f"{channels}, no bias", (channels, block.taps, False), ELEMENT * channels
    )
    label = f"{heads} heads over {groups}, of {width} × {size}"
    yield Case("delta_rule", label, (heads, width, groups, size), 100 * inner * size)
    shape = inner, heads, shapes.spec.norm_epsilon, True
    yield Case("gated_rms_norm", f"{inner}, gated last", shape, ELEMENT * inner)
    yield shapes.row_parallel(inner)
