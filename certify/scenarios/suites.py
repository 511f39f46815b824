"""The suites, by name."""

from collections.abc import Callable
from functools import partial

from certify.scenarios import caches, lengths, neighbours, sweeps, tokens
from certify.scenarios.planner import Planner
from certify.scenarios.quick import quick
from certify.scenarios.sampling import sampling
from certify.scenarios.scenario import Plan, Workload

SUITE_VERSION = 2  # Raise it when a suite asks for other tokens, or a check grows stricter.


def brief(workload: Workload) -> Plan:
    """`quick`. The user's prompts may be too few or too short to show anything."""
    plan = quick(workload)
    if workload.own_prompts:
        neighbours.own_work(Planner(workload, plan))
    return plan


def thorough(workload: Workload, full: bool) -> Plan:
    """`standard`, or `full`. Both contain `quick`, which runs the user's own prompts."""
    plan = quick(workload)
    planner = Planner(workload, plan)
    repeat, plan.sweeps_kernels = plan.scenarios.pop(), True
    ragged, long = neighbours.ragged(planner), caches.long_request(planner)

    neighbours.layouts(planner, ragged)
    neighbours.shared_prefix(planner)
    neighbours.tied_routers(planner)
    sampling(planner)
    caches.prefix_cache(planner, long)
    caches.chunks(planner, long, ragged)
    caches.preemption(planner)
    sweeps.row_counts(planner)
    sweeps.small_row_counts(planner)
    sweeps.many_responses(planner)
    lengths.positions(planner)
    lengths.long_context(planner)
    lengths.window_edges(planner)
    lengths.chunk_edges(planner)
    sweeps.large_row_counts(planner, per_doubling=12 if full else 6)
    if full:
        lengths.whole_context(planner)
    tokens.special_tokens(planner)
    tokens.stopping(planner)
    tokens.prompt_logprobs(planner)
    plan.scenarios.append(repeat)  # Late, so that whatever the rest left behind shows.
    neighbours.fresh_process(planner, ragged)

    if all(can.updates for can in workload.capabilities.values()):
        caches.across_updates(planner)
        plan.steps, plan.reloads = int(full), True
    else:
        planner.skip("update" if full else "refit", "an engine cannot update its weights")
    return plan


SUITES: dict[str, Callable[[Workload], Plan]] = {
    "quick": brief,
    "standard": partial(thorough, full=False),
    "full": partial(thorough, full=True),
}
