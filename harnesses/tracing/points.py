"""The values between a decoder's operators, named alike for every engine and layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.blocks import BLOCKS
from harnesses.tracing.hashes import tensors


@dataclass(frozen=True)
class Point:
    layer: int  # The final norm and what follows it count as one more layer.
    name: str
    operator: str  # The one that makes it.
    reads: tuple[int, ...]  # That operator's inputs, as indices of earlier points.
    # Its width, if tensor parallelism cuts its columns. Otherwise it is as wide as the model, and
    # sequence parallelism may cut its rows.
    columns: int | None


@dataclass(frozen=True)
class Site:
    """The points that a module's arguments and results are, in order.

    "qkv", "grouped_qkv", "qkv_a", "gate_up" and Mamba's "projected" are fused results, and "route"
    is all of a router's. The inputs count only in a call with just that many tensors.
    """

    inputs: tuple[str | None, ...] = ()
    outputs: tuple[str, ...] = ()
    rerun: bool = True  # On one rank, calling it again with other rows is safe and meaningful.
    needs: str | None = None  # A module without this attribute is an identity, and has no outputs.
    # Asked of its parent: whether its first two dimensions are the other way round in this pass.
    transposed: Callable[[Any], bool] | None = None
    # From its one result, a view for each of `outputs`, with the tokens first.
    views: Callable[[Tensor], Sequence[Tensor]] | None = None

    def results(self, result: Any) -> list[Tensor]:
        return list(self.views(result)) if self.views else tensors(result)


def model_points(spec: ModelSpec) -> list[Point]:
    """Each point comes after all that it depends on."""
    points: list[Point] = []
    latest: dict[str, int] = {}

    def add(name: str, operator: str, reads: str, columns: int | None = None) -> None:
        inputs = tuple(latest[read] for read in reads.split())
        points.append(Point(layer, name, operator, inputs, columns))
        latest[name] = len(points) - 1

    # The names of each block's input, and of its norm.
    entries = [("input", "attention_norm"), ("residual", "mlp_norm")]
    if spec.single_blocks:
        entries = [("input", "norm")]
    stream = ""
    for layer, blocks in enumerate(spec.layers):  # noqa: B007
        for block, (name, norm) in zip(blocks, entries, strict=True):
            add(name, "residual" if stream else "embedding", stream)
            add(norm, "rms_norm", name)
            for step in BLOCKS[type(block)].steps(block, norm):
                add(*step)
            if spec.post_norms:
                add(f"post_{norm}", "rms_norm", points[-1].name)
            stream = f"{name} {points[-1].name}"
    layer = len(spec.layers)
    add("input", "residual", stream)
    add("final_norm", "rms_norm", "input")
    add("logits", "linear", "final_norm")
    add("logprobs", "logprobs", "logits")
    add("processed", "logprobs", "logits")
    return points
