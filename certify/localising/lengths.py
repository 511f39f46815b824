"""Test a row count, or a position, in the engine itself: by prefills of chosen lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice, pairwise

import numpy as np

from certify.localising.difference import Difference, compare, first_difference
from certify.localising.pattern import beyond_chance
from certify.localising.replay import Replay, Trace
from certify.localising.trigger import row_counts, span_words
from certify.protocol import Job, Request, Schedule
from certify.running.sides import Sides

LONGEST = 4096  # Tokens in one prefill. More rows take several.
MOST_EDGES = 2
CONTROL_ROWS = 32


@dataclass(frozen=True)
class Prefills:
    """Passes of a row's side that start with the row's sequence, and go on with any tokens."""

    sides: Sides
    difference: Difference
    row: np.void

    @property
    def trace(self) -> Trace:
        return self.difference.traces[self.row["trace"]]

    @property
    def longest(self) -> int:
        context = self.sides.model.spec.context
        capabilities = self.sides.capabilities[self.trace.role]
        limits = context, capabilities.most_tokens, capabilities.most_rows
        return min([LONGEST, *(limit - 1 for limit in limits if limit)])

    def run(self, lengths: Sequence[int], together: bool, watched: Sequence[int]) -> Trace:
        """Each further sequence starts a token later, so that none is found in a cache."""
        failed = self.trace.replay
        sequence, requests = self.trace.sequences[int(self.row["request"])], []
        for number, length in enumerate(lengths):
            # Scoring has a row for its last token too, and needs two.
            size = length + 1 if failed.role == "generation" else max(2, length)
            tokens = tuple(islice(cycle(sequence), number, number + size))
            forced = tokens[-1:] if failed.job.requests[0].forced else None
            requests.append(Request(number, tokens[:-1], 1, forced))
        job = Job(requests, failed.job.sampling, Schedule(len(requests) if together else 1))
        replay = Replay(failed.role, job, dict(enumerate(watched)), (), failed.tied)
        return replay.observed(self.sides)[-1]

    def of(self, rows: int, watched: int, fewest: int = 1) -> Trace:
        """One pass of about so many rows, in at least `fewest` sequences."""
        count = max(fewest, -(-rows // self.longest))
        return self.run([-(-rows // count)] * count, True, [watched])


def row_count_trigger(prefills: Prefills, other: np.void) -> str | None:
    """One row, at one position, must change its bits at a count however the pass is made up."""
    row, point, traces = prefills.row, prefills.difference.point, prefills.difference.traces
    own, reach = int(row["rows"]), int(row["position"]) + 1
    others = min(int(other["rows"]), max(own, prefills.longest))
    first = prefills.of(own, reach)
    if (first.rows_like(point, row)["hash"] != row["hash"]).any():
        return None
    firsts = {own: first} | {count: prefills.of(count, reach) for count in {others, reach} - {own}}
    found = first_difference([*firsts.values()], last=point)
    if found is None or found.point != point:
        return None
    followed = found.first[found.bad][found.first["position"][found.bad].argmin()]
    labels = _sweep(prefills, firsts, followed)
    if own not in labels:
        return None
    # It accounts for this failure only if some other count gives the other pass's bits.
    usual = traces[other["trace"]].rows_like(point, followed)["hash"].tolist()
    if not {labels.get(others), *usual} & (set(labels.values()) - {labels[own]}):
        return None
    steady = prefills.trace.role != traces[other["trace"]].role and labels[own] not in usual
    return row_counts({"counts": labels, "observed": labels[own]}, other_is_steady=steady)


def _sweep(prefills: Prefills, known: dict[int, Trace], row: np.void) -> dict[int, int]:
    """The row's bits by the pass's row count, or nothing if they depend on more than that."""
    point, fewest = prefills.difference.point, int(row["position"]) + 1
    usual, top = known[max(known)], max(*known, min(2 * max(known), prefills.longest))
    labels: dict[int, int] = {}  # By the count that ran, since an engine may pad or cut a pass.

    @cache
    def bits(count: int, sequences: int = 1) -> int:
        trace = (sequences == 1 and known.get(count)) or prefills.of(count, fewest, sequences)
        rows = trace.rows_like(point, row)
        if not len(rows) or first_difference([usual, trace], last=point - 1):
            raise _Refuted
        ran, found = int(rows[0]["rows"]), int(rows[0]["hash"])
        if labels.setdefault(ran, found) != found:
            raise _Refuted
        return found

    grid = {fewest, top, *known, *(4**n for n in range(8))}
    edges = pairwise(count for count in sorted(grid) if fewest <= count <= top)
    try:
        for number, (low, high) in enumerate(it for it in edges if bits(it[0]) != bits(it[1])):
            if number == MOST_EDGES:
                return {}
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if bits(middle) == bits(low) else (low, middle)
            # So far, the sequence's length would explain it as well. Two halves tell them apart.
            for count in low - low % 2, high + high % 2:
                if count and bits(count) != bits(count, sequences=2):
                    return {}
    except _Refuted:
        return {}
    if fewest == 1:  # However it was padded, the engine has no smaller pass.
        labels[1] = bits(1)
    return dict(sorted(labels.items()))


class _Refuted(Exception):
    """The row is missing, its inputs changed, or one count gave it two results."""


def row_count_is_ruled_out(prefills: Prefills, sound_rows: int) -> bool:
    """Whether plain prefills give the same bits at the failing row count as at a sound one."""
    row, difference = prefills.row, prefills.difference
    counts = int(row["rows"]), sound_rows
    if counts[0] == counts[1]:
        return True
    reach, traces = int(row["position"]) + 1, []
    if reach <= min(counts):
        traces = [prefills.of(count, reach) for count in counts]
    else:  # The row itself fits no such prefill, so enough others stand in for it.
        copies = -(-CONTROL_ROWS // min(counts))
        for count in counts:
            lengths = [min(count, prefills.longest)] * copies
            traces.append(prefills.run(lengths, False, [min(counts)] * copies))
        alike = np.logical_or.reduce(
            [
                (rows["trace"] == row["trace"]) & (rows["rows"] == row["rows"])
                for rows in (difference.first, difference.second)
            ]
        )
        rate = (difference.bad[alike].sum() - 1) / alike.sum()  # Less the row that was picked.
        if not beyond_chance(rate, len(compare(traces, difference.point).first)):
            return False
    reached = counts[0] in traces[0].at(difference.point)["rows"]
    return reached and first_difference(traces, last=difference.point) is None


def position_trigger(sides: Sides, difference: Difference) -> str | None:
    """Other sequences, at other places in other passes, must differ at just the same positions."""
    both = [Prefills(sides, difference, row) for row in difference.example]
    if both[0].trace.role == both[1].trace.role:
        return None
    length = min(2 * int(both[0].row["position"]) + CONTROL_ROWS, *(it.longest - 2 for it in both))
    lengths = [length, length + 1, length + 2]
    traces = [each.run(lengths, True, [length] * 3) for each in both]
    found = first_difference(traces, last=difference.point)
    if found is None or found.point != difference.point:
        return None
    positions = found.first["position"]
    low, high = int(positions[found.bad].min()), int(positions[found.bad].max())
    inside = (low <= positions) & (positions <= high)
    if not found.bad[inside].all() or len(positions) < 3 * length:
        return None
    everywhere = low <= 1 and high == length - 1
    if everywhere or not low <= both[0].row["position"] <= high:
        return None
    return span_words(low, high, 0, length - 1, "position")
