"""The first point at which rows of equal content have unequal hashes.

Nothing differs before it, in any watched row. So its operator's inputs agree, and for attention
those include every earlier key.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from certify.core.schema import Role
from certify.localising.replay import Observations, Trace


@dataclass(frozen=True)
class Difference:
    """Pairs of observations of one point: `first[i]` and `second[i]` should be equal."""

    traces: Sequence[Trace]
    point: int
    first: Observations
    second: Observations
    ignored: Collection[int] = ()  # Points that were seen, but say nothing of this difference.

    @property
    def bad(self) -> NDArray[np.bool_]:
        return self.first["hash"] != self.second["hash"]

    @property
    def example(self) -> tuple[np.void, np.void]:
        """The pair that is soonest reached again, and then the cheapest to run alone."""
        candidates = np.flatnonzero(self.bad)
        launches = self.first["launch"][candidates] + self.second["launch"][candidates]
        index = candidates[np.lexsort([self.first["position"][candidates], launches])[0]]
        return self.first[index], self.second[index]

    @property
    def by_role(self) -> dict[Role, Trace]:
        return {self.traces[row["trace"]].role: self.traces[row["trace"]] for row in self.example}

    def hidden(self) -> set[int]:
        """This point, and those between it and the last ones that both traces show."""
        traces = [self.traces[row["trace"]] for row in self.example]
        hidden, waiting = {self.point}, [self.point]
        while waiting:
            for read in traces[0].points[waiting.pop()][3]:
                shown = read not in self.ignored and all(len(it.at(read)) for it in traces)
                if read not in hidden and not shown:
                    hidden.add(read)
                    waiting.append(read)
        return hidden

    def operators(self) -> list[tuple[int, str]]:
        """The layers and operators of the hidden points."""
        points = self.traces[0].points
        return [(points[number][0], points[number][2]) for number in sorted(self.hidden())]


def principal(operators: Sequence[str]) -> str:
    """What to call several operators that an engine runs as one."""
    if "attention" in operators:  # Its gate, or latent attention's matmuls, may follow it.
        return "attention"
    return "experts" if len(operators) > 1 and "grouped_linear" in operators else operators[-1]


def first_difference(traces: Sequence[Trace], last: int | None = None) -> Difference | None:
    points = traces[0].points
    for point in range(len(points) if last is None else last + 1):
        found = compare(traces, point)
        if found.bad.any() and not _harmless(found):
            return found
    return None


def compare(traces: Sequence[Trace], point: int) -> Difference:
    """Pair each observation with its content's last one. If the sides differ, only across them."""
    parts = [trace.at(point) for trace in traces]
    for number, part in enumerate(parts):
        part["trace"] = number
    rows = np.concatenate(parts)
    rows = rows[np.argsort(rows["content"], kind="stable")]
    lasts = np.searchsorted(rows["content"], rows["content"], side="right") - 1
    others = lasts != np.arange(len(rows))
    every = Difference(traces, point, rows[others], rows[lasts[others]])
    generates = np.array([trace.role == "generation" for trace in traces])
    across = generates[every.first["trace"]] != generates[every.second["trace"]]
    if not (every.bad & across).any():
        return every
    return Difference(traces, point, every.first[across], every.second[across])


def spread(traces: Sequence[Trace]) -> list[float]:
    """The share of the rows that differ after each layer, which is the next one's input."""
    inputs = [
        n for n, (layer, name, *_) in enumerate(traces[0].points) if layer and name == "input"
    ]
    pairs = (compare(traces, point).bad for point in inputs)
    return [round(float(bad.sum()) / max(1, len(bad)), 6) for bad in pairs]


def _harmless(found: Difference) -> bool:
    """Most rows differ, yet none does at the next point: one value is held in two forms."""
    if found.bad.mean() < 0.5 or found.bad.sum() < 16:
        return False
    points, downstream = found.traces[0].points, {found.point}
    for point in range(found.point + 1, len(points)):
        if downstream.intersection(points[point][3]):
            downstream.add(point)
            if len((later := compare(found.traces, point)).first):
                return not later.bad.any()
    return False
