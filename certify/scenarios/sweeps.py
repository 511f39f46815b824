"""Scenarios that walk through row counts and positions, since a threshold may lie anywhere."""

import itertools
import math

from certify.protocol import Schedule
from certify.scenarios import expectations as expect
from certify.scenarios.planner import Planner

EVERY_COUNT = 320
MOST_ROWS = 4096
EVERY_POSITION = 2112
MOST_LOGITS = 2**27  # In one scoring pass.


def row_counts(planner: Planner) -> None:
    """One request leaves at each step. Scored alone, their lengths sweep that side as well."""
    requests = [planner.request(1, new) for new in range(EVERY_COUNT + 1, 1, -1)]
    proofs = [
        expect.decoded_at(EVERY_COUNT),
        expect.launched("training", range(3, EVERY_COUNT + 1)),
    ]
    proofs += [expect.REPLAYED_GRAPHS] * planner.has("generation", "graphs")
    planner.add("row-counts", requests, Schedule(EVERY_COUNT), expectations=proofs)


def small_row_counts(planner: Planner) -> None:
    """Another order of summation moves few 16-bit values, so one step of a few rows can miss it."""
    most = 32
    stays = (min(math.ceil(64 / rows), 24) for rows in range(most, 0, -1))
    requests = [
        planner.request(2 + 5 * index % 11, 1 + steps)
        for index, steps in enumerate(itertools.accumulate(stays))
    ]
    scoring = Schedule(2, gradients=planner.has("training", "gradients"))
    proofs = [expect.decoded_at(most)]
    graphs = [expect.REPLAYED_GRAPHS] * planner.has("generation", "graphs")
    planner.add("small-row-counts", requests, Schedule(most), scoring, proofs + graphs)
    planner.add("eager", requests, Schedule(most, graphs=False), Schedule(4), proofs)


def large_row_counts(planner: Planner, per_doubling: int) -> None:
    """Prefills in groups of equal length, which no engine has to pad."""
    group, new = 4, 4
    powers = [2**exponent for exponent in range(9, MOST_ROWS.bit_length())]
    ladder = (rows for top in powers for rows in range(top, top // 2, -top // 2 // per_doubling))
    counts = {rows for rows in ladder if rows > EVERY_COUNT}
    # Scoring adds the new tokens. These let it land on the powers of two as well.
    counts |= {rows - group * new for rows in powers}
    fitting = sorted(rows for rows in counts if rows // group + new <= planner.context)
    planner.fits(f"{MOST_ROWS:,} rows in large-row-counts", MOST_ROWS // group + new)
    fitting = fitting or [min(counts)]
    requests = [planner.request(rows // group, new) for rows in fitting for _ in range(group)]
    proofs = [
        expect.launched("generation", fitting),
        expect.launched("training", fitting, slack=group * new),
    ]
    planner.add("large-row-counts", requests, Schedule(group), Schedule(group), proofs)


def many_responses(planner: Planner) -> None:
    """Many sequences in one scoring pass, with as many rows of logits as memory allows."""
    count = 64
    new = max(2, min(MOST_ROWS, MOST_LOGITS // planner.workload.vocabulary) // count)
    requests = [planner.request(MOST_ROWS // count - new + 2, new) for _ in range(count)]
    proof = expect.launched("training", [MOST_ROWS], slack=2 * count)
    planner.add("many-responses", requests, Schedule(count), Schedule(count), [proof])


def positions(planner: Planner) -> None:
    """Decode at every position from where `row_counts` ends. Each request takes one stretch."""
    stretch = 256
    planner.fits(f"positions up to {EVERY_POSITION:,}", EVERY_POSITION + 1)
    end = min(EVERY_POSITION + 1, planner.context)
    starts = range(EVERY_COUNT, end - 1, stretch) or [EVERY_COUNT]
    # A request's first token comes from its prefill, so the stretches overlap by one.
    requests = [planner.request(at, max(2, min(stretch + 1, end - at))) for at in starts]
    chunked = planner.has("generation", "chunked_prefill") and starts[-1] > 1000
    budget = 1000 if chunked else None
    planner.add("positions", requests, Schedule(len(requests), token_budget=budget))


def long_context(planner: Planner) -> None:
    """Attention splits its keys most readily when one long request has the device to itself."""
    length = min(MOST_ROWS + 35, planner.context)
    planner.add("long-context", [planner.request(max(1, length - 48), 48)])


def whole_context(planner: Planner) -> None:
    """Decode across each further power of two, halfway between them, and to the last position."""
    new, context = 32, planner.context
    powers = (2**exponent for exponent in range(12, context.bit_length()))
    marks = (mark for power in powers for mark in (power * 3 // 2, power * 2))
    ends = [*(mark + new // 2 for mark in marks if mark + new // 2 < context), context]
    requests = [planner.request(max(1, end - new), new) for end in ends]
    chunked = planner.has("generation", "chunked_prefill") and context > 2 * MOST_ROWS
    budget = MOST_ROWS if chunked else None
    planner.add("whole-context", requests, Schedule(1, token_budget=budget))
