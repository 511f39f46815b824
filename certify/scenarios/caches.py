"""Keys that were computed earlier: in another chunk, another job, or before a preemption."""

import math
from collections.abc import Sequence

from certify.protocol import Request, Schedule
from certify.scenarios import expectations as expect
from certify.scenarios.planner import Planner
from certify.scenarios.scenario import Expectation, Scenario

NEW_TOKENS = 12
LONGEST_PREFIX = 2048
WARM = Schedule(1, warm=True)


def long_request(planner: Planner) -> Request:
    """It outlasts the longest prefix by a whole block, where the context allows."""
    length = min(LONGEST_PREFIX + planner.block + 58, planner.context - 2 * NEW_TOKENS)
    return planner.request(planner.monotone(max(length, planner.block + 1)), NEW_TOKENS)


def prefix_cache(planner: Planner, long: Request) -> None:
    planner.fits(f"a cached prefix of {LONGEST_PREFIX:,} tokens", LONGEST_PREFIX + 3 * NEW_TOKENS)
    planner.add("cold-cache", [long], expectations=[expect.COLD])
    planner.add("warm-cache", [long], WARM, expectations=[_hits(planner, [len(long.prompt) - 1])])
    cuts = [n for n in (LONGEST_PREFIX, 1024, 512, 333, 256, 128, 64, 21) if n < len(long.prompt)]
    if planner.workload.windows:  # vLLM keeps a window's keys only where a prompt has ended.
        ends = [planner.request(long.prompt[: n + 1], 2) for n in cuts or [1]]
        planner.add("cached-windows", ends, WARM)
    # Attention over more keys moves the residual less, so it needs more new rows to show a fault.
    prompts = [long.prompt[:n] + planner.noise(11 + n // 12) for n in cuts or [1]]
    requests = [planner.request(prompt[: planner.context - 8], 8) for prompt in prompts]
    together = Schedule(min(4, planner.most_requests), warm=True)
    planner.add("partly-warm-cache", requests, together, expectations=[_hits(planner, cuts)])


def chunks(planner: Planner, long: Request, ragged: Sequence[Request]) -> None:
    """A chunk meets its earlier keys in the cache, so the long request sweeps that length."""
    planner.add("aligned-chunks", [long], Schedule(1, token_budget=64))
    planner.add("off-grid-chunks", ragged, Schedule(4, token_budget=61))
    budget = 37
    tails = [planner.request(budget + n, 2) for n in (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 32)]
    planner.add("short-chunks", tails, Schedule(1, token_budget=budget))


def preemption(planner: Planner) -> None:
    """Every prompt fits, with room to spare. Then each request outgrows its blocks at once.

    So it does not matter whether an engine counts tokens or blocks, or keeps some in reserve.
    """
    count, unit = 6, math.ceil(32 / planner.block) * planner.block
    requests = [planner.request(unit - 6 - index, 48) for index in range(count)]
    # With large blocks, the new tokens are few beside the prompt, but they open a block each.
    schedule = Schedule(count, cache_tokens=(count + 2) * unit)
    planner.add("preemption", requests, schedule, together=True)


def across_updates(planner: Planner) -> None:
    """Fill the prefix cache last thing before each update, and send the same prompts after it."""
    requests = [planner.request(2 * planner.block + extra, NEW_TOKENS) for extra in (45, 70)]
    hits = _hits(planner, [len(request.prompt) - 1 for request in requests])
    plan = planner.plan
    planner.add("fill-cache", requests, WARM, to=plan.before_update)
    planner.add("filled-cache", requests, WARM, expectations=[hits], to=plan.before_update)
    if not plan.before_update:  # An engine must have run, to have anything that can go stale.
        planner.add("before-refit", requests, to=plan.before_update)
    after: list[Scenario] = []
    planner.add("same-prompts", requests, WARM, to=after)
    plan.after_update[:0] = after  # First, since a cold job would empty the cache.


def _hits(planner: Planner, prefixes: Sequence[int]) -> Expectation:
    """An engine may hold back a last block, so half of the shared ones will do."""
    shared = sum(length // planner.block * planner.block for length in prefixes)
    complaint = "the prefix cache served less than half of the shared tokens"
    return expect.counted("generation", "cache_hit_tokens", complaint, max(1, shared // 2))
