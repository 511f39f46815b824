"""Scenarios that walk through positions, for reductions that depend on a sequence's length."""

from certify.protocol import Schedule
from certify.scenarios import expectations as expect
from certify.scenarios.planner import Planner
from certify.scenarios.sweeps import EVERY_COUNT

EVERY_POSITION = 2112
LONG = 4096
NEW_TOKENS = 32
PAST_A_WINDOW = 72  # More than a block of keys.


def positions(planner: Planner) -> None:
    """Decode at every position from where `row_counts` ends. Each request takes one stretch."""
    stretch, first = 256, min(EVERY_COUNT, planner.most_requests)
    planner.fits(f"positions up to {EVERY_POSITION:,}", EVERY_POSITION + 1)
    end = min(EVERY_POSITION + 1, planner.context)
    starts = range(first, end - 1, stretch) or [first]
    # A request's first token comes from its prefill, so the stretches overlap by one.
    requests = [
        planner.request(planner.monotone(at), max(2, min(stretch + 1, end - at))) for at in starts
    ]
    chunked = planner.has("generation", "chunked_prefill") and starts[-1] > 1000
    count = min(len(requests), planner.most_requests)
    batch = Schedule(count, token_budget=1000 if chunked else None)
    planner.add("positions", requests, batch, expectations=[expect.stepped(requests)])


def long_context(planner: Planner) -> None:
    """Attention splits its keys most readily when one long request has the device to itself."""
    planner.fits(f"positions beyond {LONG:,}", LONG + NEW_TOKENS)
    end = min(LONG + NEW_TOKENS - 5, planner.context)
    requests = [planner.request(planner.monotone(max(1, end - NEW_TOKENS)), NEW_TOKENS)]
    planner.add("long-context", requests, expectations=[expect.stepped(requests)])


def window_edges(planner: Planner) -> None:
    """Decode across the position where each window first hides a key, and prefill across it.

    The keys differ, so that one more or fewer shows. `positions` walks the edge through the blocks
    of a short window, and these steps do so for a long one.
    """
    for window in planner.workload.windows:
        name = f"window-of-{window}"
        if window < planner.workload.context and planner.fits(name, window + PAST_A_WINDOW):
            before = min(window - 1, 8)
            requests = [
                planner.request(window - before, before + PAST_A_WINDOW),
                planner.request(window + PAST_A_WINDOW - 8, 8),
            ]
            planner.add(name, requests, expectations=[expect.stepped(requests)])


def chunk_edges(planner: Planner) -> None:
    """End a prefill just before, on and just after a boundary of the delta rule's chunks.

    Decode takes over the state there. `positions` decodes across the other boundaries.
    """
    chunk = planner.workload.chunk
    if chunk and planner.fits("chunk-edges", 4 * chunk + 9):
        ends = (chunk * count + off for count in (1, 2, 4) for off in (-1, 0, 1))
        requests = [planner.request(end, 8) for end in ends]
        planner.add("chunk-edges", requests, expectations=[expect.stepped(requests)])


def whole_context(planner: Planner) -> None:
    """Decode across each further power of two, halfway between them, and to the last position."""
    new, context = NEW_TOKENS, planner.context
    powers = (2**exponent for exponent in range(12, context.bit_length()))
    marks = (mark for power in powers for mark in (power * 3 // 2, power * 2))
    ends = [*(mark + new // 2 for mark in marks if mark + new // 2 < context), context]
    requests = [planner.request(planner.monotone(max(1, end - new)), new) for end in ends]
    chunked = planner.has("generation", "chunked_prefill") and context > 2 * LONG
    alone = Schedule(1, token_budget=LONG if chunked else None)
    planner.add("whole-context", requests, alone, expectations=[expect.stepped(requests)])
