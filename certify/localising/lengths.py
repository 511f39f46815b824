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
        context = self.sides.model.config.get("max_position_embeddings")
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
    row, point = prefills.row, prefills.difference.point
    reach = int(row["position"]) + 1
    own = int(row["rows"])
    others = min(int(other["rows"]), max(own, prefills.longest))
    firsts = [prefills.of(count, reach) for count in sorted({own, others, reach})]
    found = first_difference(firsts, last=point)
    if found is None or found.point != point:
        return None
    followed = found.first[found.bad][found.first["position"][found.bad].argmin()]
    fewest = int(followed["position"]) + 1

    @cache
    def measure(asked: int, sequences: int = 1) -> tuple[int, int | None]:
        """The pass's rows, once padded or cut, and the row's bits if its inputs are as usual."""
        trace = prefills.of(asked, fewest, sequences)
        rows = trace.rows_like(point, followed)
        if not len(rows) or first_difference([firsts[-1], trace], last=point - 1):
            return asked, None
        return int(rows[0]["rows"]), int(rows[0]["hash"])

    top = max(own, others, min(2 * max(own, others, reach), prefills.longest))
    grid = {fewest, own - 1, own, own + 1, others, top, *(4**n for n in range(top.bit_length()))}
    seen = {count: measure(count) for count in sorted(grid) if fewest <= count <= top}
    edges = [(low, high) for low, high in pairwise(seen) if seen[low][1] != seen[high][1]]
    if len(edges) > MOST_EDGES or any(bits is None for _, bits in seen.values()):
        return None
    for low, high in edges:
        while high - low > 1:
            middle = (low + high) // 2
            seen[middle] = measure(middle)
            low, high = (middle, high) if seen[middle][1] == seen[low][1] else (low, middle)
        # So far, the sequence's length would explain it as well. Two halves tell them apart.
        for count in low - low % 2, high + high % 2:
            if count >= 2 and measure(count, sequences=2)[1] != measure(count)[1]:
                return None
        seen |= {n: measure(n) for n in (low - 1, high + 1) if fewest <= n <= top}
    labels = dict(sorted(seen.values(), key=lambda each: each[0]))
    if not edges or own not in labels or any(labels[n] != bits for n, bits in seen.values()):
        return None
    # It accounts for this failure if the other pass's bits are among those of some other count.
    usual = prefills.difference.traces[other["trace"]].rows_like(point, followed)["hash"].tolist()
    if labels[own] == labels.get(others) and not set(usual) & {*labels.values()} - {labels[own]}:
        return None
    findings = {"counts": labels, "observed": labels[own]}
    steady = prefills.trace.role != prefills.difference.traces[other["trace"]].role
    return row_counts(findings, other_is_steady=steady and labels[own] not in usual)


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
    # The first position has no rotation and a single key, so it escapes most faults.
    if (low <= 1 and high == length - 1) or not low <= both[0].row["position"] <= high:
        return None
    return span_words(low, high, 0, length - 1, "position")
