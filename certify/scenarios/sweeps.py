"""Scenarios that walk through row counts, since a threshold may lie anywhere."""

import itertools
import math
from collections.abc import Iterable, Sequence

from certify.protocol import Request, Schedule
from certify.scenarios import expectations as expect
from certify.scenarios.planner import Planner

EVERY_COUNT = 320
MOST_ROWS = 4096
MOST_LOGITS = 2**27  # In one scoring pass.
ENOUGH_VALUES = 2**19  # Of the hidden states, at each small row count.
MOST_REPEATED_ROWS = 96
NEW_TOKENS = 2  # One from the prefill, and one from the keys that it left.


def row_counts(planner: Planner) -> None:
    """One request leaves at each step. Scored alone, their lengths sweep that side as well."""
    most = min(EVERY_COUNT, planner.most_requests)
    requests = [planner.request(1, new) for new in range(most + 1, 1, -1)]
    proofs = [expect.decoded_at(most), expect.launched("training", range(3, most + 3))]
    proofs += [expect.REPLAYED_GRAPHS] * planner.has("generation", "graphs")
    planner.add("row-counts", requests, Schedule(most), expectations=proofs)
    if most < EVERY_COUNT:
        # The engine can still meet the other counts, as prefills.
        planner.skip(f"decoding at {most + 1} to {EVERY_COUNT} rows", planner.limits)
        _prefills(planner, "prefill-row-counts", range(most + 1, EVERY_COUNT + 1), Schedule(1))


def small_row_counts(planner: Planner) -> None:
    """Another order of summation moves few 16-bit values, so one pass of a few rows can miss it.

    Small counts are therefore repeated, the more often the smaller the model is.
    """
    rows = min(MOST_REPEATED_ROWS, math.ceil(ENOUGH_VALUES / planner.workload.activations))
    most = min(32, planner.most_requests)
    scoring = Schedule(2, gradients=planner.has("training", "gradients"))
    proofs = [expect.decoded_at(most)]
    graphs = [expect.REPLAYED_GRAPHS] * planner.has("generation", "graphs")
    requests = _draining(planner, most, rows)
    planner.add(
        "small-row-counts", requests, Schedule(most), scoring, proofs + graphs, together=True
    )
    requests = _draining(planner, most, math.ceil(rows / 8))
    planner.add("eager", requests, Schedule(most, graphs=False), Schedule(8), proofs, together=True)

    lengths = [length for length in range(2, 9) for _ in range(rows // 2 // length + 1)]
    requests = [planner.request(1, length - 1) for length in lengths]
    batch = Schedule(min(len(requests), planner.most_requests))
    proof = expect.launched("training", lengths)
    planner.add("short-sequences", requests, batch, expectations=[proof])


def large_row_counts(planner: Planner, per_doubling: int) -> None:
    """Each power of two exactly, on both sides. Between them, counts that fill no tile.

    A prompt's rows show only in the tokens that follow them, so the prompts are many and short.
    """
    group = 2 ** min(5, planner.most_requests.bit_length() - 1)
    powers = [2**exponent for exponent in range(9, MOST_ROWS.bit_length())]
    counts = [rows - scored for rows in powers for scored in (group * NEW_TOKENS, 0)]
    packs = group > 1 and planner.has("training", "packing")
    scoring = Schedule(group, padding="packed" if packs else "right")
    _prefills(planner, "powers-of-two", counts, scoring)

    group = max(1, group - 1)
    rungs = range(1, per_doubling)
    ladder = (top / 2 ** (rung / per_doubling) for top in powers for rung in rungs)
    counts = sorted({round(rows / group) * group for rows in ladder if rows > EVERY_COUNT})
    scoring = Schedule(group, gradients=planner.has("training", "gradients"))
    _prefills(planner, "large-row-counts", counts, scoring)


def many_responses(planner: Planner) -> None:
    """Many sequences in one scoring pass, with as many rows of logits as memory allows."""
    count = 256
    new = max(2, min(MOST_ROWS, MOST_LOGITS // planner.workload.vocabulary) // count)
    requests = [planner.request(MOST_ROWS // count - new + 1, new) for _ in range(count)]
    proof = expect.launched("training", [MOST_ROWS + count])
    batch = Schedule(min(count, planner.most_requests))
    planner.add("many-responses", requests, batch, Schedule(count), [proof])


def _draining(planner: Planner, count: int, rows_at_each: int) -> list[Request]:
    """Requests that leave one by one, once that many rows have been decoded at each count."""
    stays = (min(math.ceil(rows_at_each / rows), 32) for rows in range(count, 0, -1))
    ends = [*itertools.accumulate(stays)][::-1]
    return [planner.request(2 + 5 * index % 11, 1 + steps) for index, steps in enumerate(ends)]


def _prefills(planner: Planner, name: str, counts: Iterable[int], scoring: Schedule) -> None:
    """A pass for each count, of prompts of equal length, which no engine has to pad."""
    group = scoring.batch_size
    longest = (planner.context - NEW_TOKENS) * group
    fitting = _at_most(planner, f"{name} in training", [*counts], longest)
    whole = _at_most(planner, f"{name} in generation", fitting, planner.most_rows)
    if not fitting:
        return
    requests = [
        planner.request(rows // group, NEW_TOKENS) for rows in fitting for _ in range(group)
    ]
    proofs = [expect.launched("training", [rows + group * NEW_TOKENS for rows in fitting])]
    proofs += [expect.launched("generation", whole)] if whole else []
    planner.add(name, requests, Schedule(group, whole_prompts=True), scoring, proofs)


def _at_most(planner: Planner, what: str, counts: Sequence[int], most: int) -> list[int]:
    if max(counts, default=0) > most:
        planner.skip(f"{what} beyond {most:,} rows", planner.limits)
    return [rows for rows in counts if rows <= most]
