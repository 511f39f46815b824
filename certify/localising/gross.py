"""Tell an error from rounding, and find the first operator that makes a large difference.

Unlike kernels differ from the first operator on. Rounding grows slowly from there, whereas an
error is a jump: far above the dtype's precision, and several times all that came before it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from certify.comparison.bits import common_prefix
from certify.core.schema import Config
from certify.localising.difference import Difference
from certify.localising.failure import both_sides
from certify.localising.replay import Observations, Trace
from certify.protocol import Completion
from certify.running.jobs import Exchange
from certify.running.sides import Sides

# A relative difference that one operator's rounding stays below. A request whose logprobs are
# closer than this on average is not replayed.
ROUNDING = {"bf16": 0.03, "fp16": 0.01, "fp32": 0.003, "fp8": 0.25}
JUMP = 5
WORST = 4  # How much further one row may stray than the median row.
LOGITS = 8  # The size of a logit, to which a difference in logprobs is relative.
SPARSE, DENSE = 448, 64  # Rows that are sketched: across the sequence, and at its end.
FEW = 8  # A mean of few tokens is noisy, so it counts as if so many more agreed.


@dataclass(frozen=True)
class GrossError:
    exchange: Exchange
    difference: Difference  # Of the rows in which it is large.
    note: str

    def starts_at(self, first: Difference | None) -> bool:
        return first is not None and first.point in self.difference.hidden()


def find_gross_error(
    sides: Sides, exchanges: Sequence[Exchange], forcing: bool
) -> GrossError | None:
    """Trace one request whose logprobs are far apart: the first that is nearly the farthest."""
    rounding = _rounding(sides.config)
    gaps = [
        [_gap(*it) for it in zip(each.generated.completions, each.scored.completions, strict=True)]
        for each in exchanges
    ]
    if (widest := max(map(max, gaps))) <= rounding:
        return None
    index = next(n for n, each in enumerate(gaps) if max(each) > max(rounding, widest / 2))
    request = exchanges[index].scoring_job.requests[int(np.argmax(gaps[index]))]
    length = len(request.sequence) - 1
    positions = {*range(0, length, -(-length // SPARSE)), *range(length)[-DENSE:]}
    traces = [
        trace
        for replay in both_sides(exchanges[: index + 1], {request.id: length}, forcing)
        for trace in replace(replay, sketched=tuple(positions)).observed(sides)
    ]
    temperature = exchanges[index].scoring_job.sampling.temperature
    for difference, size, before in _jumps(traces, rounding, temperature):
        if traces[0].points[difference.point][2] == "logprobs":
            how = f"the logprobs differ by {size * LOGITS:.2g}, and the values before them"
        else:
            how = f"its results differ by {size:.0%}, and the values before it"
        note = f"the gap is far beyond rounding: {how} by at most {before:.1%}"
        return GrossError(exchanges[index], difference, note)
    return None


def _rounding(config: Config) -> float:
    return ROUNDING["fp8" if config.precision.recipe else config.precision.dtype]


def _gap(first: Completion, second: Completion) -> float:
    shared = common_prefix(first.tokens, second.tokens)
    with np.errstate(invalid="ignore"):
        gaps = np.abs([first.logprobs - second.logprobs, first.processed - second.processed])
    return float(np.nan_to_num(gaps[:, :shared], posinf=0).sum(1).max()) / (shared + FEW)


def _jumps(
    traces: Sequence[Trace], rounding: float, temperature: float
) -> Iterator[tuple[Difference, float, float]]:
    """Each large difference, with its size and the largest size before it."""
    points = traces[0].points
    measured = {n: it for n in range(len(points)) if len((it := _distances(traces, n))[1])}
    # Of the median row, and of the worst: an error may strike only some rows.
    sizes = {n: np.array([np.median(far), far.max()]) for n, (_, far) in measured.items()}
    before, routed = np.zeros(2), False
    for point, (pairs, far) in measured.items():
        _, name, operator, _ = points[point]
        if name == "logprobs" and point - 2 in measured:
            # Only the response has logprobs, and a prompt that agrees must not dilute its rounding.
            normed, apart = measured[point - 2]
            own = np.isin(normed.first["position"], pairs.first["position"])
            before[0] = max(before[0], apart[own].sum() / max(1, own.sum()))
        limits = np.maximum([rounding, WORST * rounding], JUMP * before)
        if name == "processed":
            limits /= min(1, temperature)
        # Rounding alone can send a row to another expert, or take its token out of top-p.
        routed = operator == "combine" or (routed and name != "input") or name == "processed"
        kinds = np.flatnonzero((sizes[point] > limits)[: 1 if routed else 2])
        if not len(kinds):
            # The mean, since attention spreads what a few rows have to all the later ones.
            before = np.maximum(before, [max(far.mean(), sizes[point][0]), far.max()])
            continue
        kind, readers = kinds[0], _readers(traces[0], point, sizes)
        # Otherwise the engines hold one value in two forms.
        if not readers or any(
            sizes[n][kind] > max(2 * before[kind], rounding / 2) for n in readers
        ):
            large = far > limits[kind]
            # Raw logprobs that agree vouch for the logits, which have no sketch.
            blind = set(range(point)) - set(measured) if name != "processed" else set()
            difference = Difference(traces, point, pairs.first[large], pairs.second[large], blind)
            yield difference, float(np.median(far[large])), float(before[kind])


def _readers(trace: Trace, point: int, measured: dict[int, NDArray[np.float64]]) -> set[int]:
    """The nearest measured points that depend on this one."""
    hidden, found = {point}, set[int]()
    for later in range(point + 1, len(trace.points)):
        if hidden.intersection(trace.points[later][3]):
            (found if later in measured else hidden).add(later)
    return found


def _distances(traces: Sequence[Trace], point: int) -> tuple[Difference, NDArray[np.float64]]:
    """Generation's rows beside training's, whose trace is the last, and how far apart they are."""
    parts = [_values(trace, point) for trace in traces]
    for number, (rows, _) in enumerate(parts):
        rows["trace"] = number
    *generated, (scored, references) = parts
    rows, values = (np.concatenate(each) for each in zip(*generated, strict=True))
    places = {content: n for n, content in enumerate(scored["content"].tolist())}
    partners = np.array([places.get(it, -1) for it in rows["content"].tolist()], np.int64)
    paired = partners >= 0
    rows, values, partners = rows[paired], values[paired], partners[paired]
    scales = np.maximum(*(np.linalg.norm(it, axis=1) for it in (values, references[partners])))
    if traces[0].points[point][2] == "logprobs":
        scales[:] = LOGITS
    with np.errstate(invalid="ignore"):
        far = np.linalg.norm(values - references[partners], axis=1) / scales
    known = np.isfinite(far)
    return Difference(traces, point, rows[known], scored[partners[known]]), far[known]


def _values(trace: Trace, point: int) -> tuple[Observations, NDArray[np.float64]]:
    rows = trace.at(point)
    if trace.points[point][2] == "logprobs":  # Their hashes are their own bits.
        return rows, rows["hash"].astype(np.int32).view(np.float32)[:, None].astype(np.float64)
    return rows, trace.sketches(point).astype(np.float64)
