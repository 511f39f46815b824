"""Turn scenarios into jobs for the two sides, and their outcomes into pairs of results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from certify.comparison.bits import Comparison, common_prefix
from certify.core.errors import Inconclusive
from certify.core.schema import Role
from certify.core.wording import ranges
from certify.protocol import Harness, Job, Outcome
from certify.report.evidence import Evidence, Pair
from certify.report.schema import Control
from certify.running.ranks import Merged, Ranks
from certify.scenarios.expectations import DECODED, TEACHER_FORCED
from certify.scenarios.scenario import Scenario

# Where an engine cannot be forced, schedules must share this many sampled tokens of a request.
MIN_COMMON_TOKENS = 8


@dataclass(frozen=True)
class Generated:
    scenario: Scenario
    job: Job
    outcome: Merged
    unmet: list[str]

    def scoring_job(self, router_replay: bool) -> Job:
        requests = [
            replace(request, forced=tuple(completion.tokens.tolist()))
            for request, completion in zip(self.job.requests, self.outcome.completions, strict=True)
        ]
        if router_replay and self.outcome.routing is None:
            raise Inconclusive("generation reported no routing to replay")
        replay = self.outcome.routing if router_replay else None
        sampling = self.scenario.returned or self.scenario.sampling
        return Job(requests, sampling, self.scenario.scoring, replay=replay)


@dataclass(frozen=True)
class Exchange:
    """A scenario, with what each side was asked and what it answered."""

    scenario: Scenario
    generation_job: Job
    generated: Merged
    scoring_job: Job
    scored: Merged
    unmet: list[str]

    def pairs(self, scenario: int, step: int) -> list[Pair]:
        pairs = _pair_up(self.scoring_job, self.generated, self.scored, scenario, step)
        return list(map(_as_a_server_shows, pairs) if self.scenario.returned else pairs)

    def routing_flips(self) -> tuple[int, int]:
        """How many choices of experts both sides reported, and how many of those differ."""
        if self.generated.routing is None or self.scored.routing is None:
            return 0, 0
        first, second = np.concatenate(self.generated.routing), np.concatenate(self.scored.routing)
        known = (first[..., 0] >= 0) & (second[..., 0] >= 0)
        return int(known.sum()), int((known & (first != second).any(-1)).sum())

    def describe(self) -> dict[str, Any]:
        """The scenario's entry in the report, less what follows from the evidence."""
        outcomes: dict[Role, Outcome] = {"generation": self.generated, "training": self.scored}
        unseen = self.scenario.generation.prompt_logprobs or self.scenario.returned
        expectations = [DECODED] * (not unseen)
        expectations += [TEACHER_FORCED, *self.scenario.expectations]
        unmet = [it.complaint for it in expectations if not it.holds(outcomes[it.role].activity)]
        observed = {role: _summary(outcome) for role, outcome in outcomes.items()}
        return {"name": self.scenario.name, "observed": observed, "unmet": self.unmet + unmet}


class Generator:
    """Samples each request once. Later scenarios force those tokens through decode."""

    def __init__(self, forcing: bool) -> None:
        self.forcing = forcing
        self.sampled: dict[int, tuple[int, ...]] = {}

    def generate(self, side: Ranks[Harness], scenario: Scenario) -> Generated:
        requests = scenario.requests
        if self.forcing:
            requests = [replace(it, forced=self.sampled.get(it.id, it.forced)) for it in requests]
        job = Job(requests, scenario.sampling, scenario.generation)
        outcome = run_scenario(side, Harness.generate, job, scenario)
        unmet = scenario.audit(outcome)
        if scenario.returned:  # A server's draws are its own affair.
            return Generated(scenario, job, outcome, unmet)
        for request, completion in zip(requests, outcome.completions, strict=True):
            first = self.sampled.setdefault(request.id, tuple(completion.tokens.tolist()))
            shared = common_prefix(np.array(first), completion.tokens)
            if shared < min(MIN_COMMON_TOKENS, len(first)):
                unmet.append(f"request {request.id} repeated only {shared} of its tokens")
        return Generated(scenario, job, outcome, unmet)


def run_scenario(
    side: Ranks[Harness], method: Callable[[Harness, Job], Outcome], job: Job, scenario: Scenario
) -> Merged:
    if scenario.tied_routers:
        side.call(Harness.tie_routers, True)
    outcome = side.run(method, job)
    if scenario.tied_routers:
        side.call(Harness.tie_routers, False)
    return outcome


def run_control(side: Ranks[Harness], exchange: Exchange) -> Control:
    """Score an exchange again with a difference planted, and compare it like any other result."""
    job = replace(exchange.scoring_job, control=True)
    planted = run_scenario(side, Harness.score, job, exchange.scenario)
    seen = Comparison(Evidence.from_pairs(_pair_up(job, exchange.scored, planted, 0, 0))).tokens()
    return Control(
        compared=seen.compared, mismatched=seen.mismatched, rows_mismatched=seen.rows_mismatched
    )


def _pair_up(job: Job, first: Merged, second: Merged, scenario: int, step: int) -> Iterator[Pair]:
    """A rank that disagrees with its side's first one adds a sequence of its own."""
    pairs = [
        Pair(scenario, step, request.id, request.prompt, *completions)
        for request, *completions in zip(
            job.requests, first.completions, second.completions, strict=True
        )
    ]
    yield from pairs
    yield from (replace(pairs[index], generation=other) for index, other in first.dissent)
    yield from (replace(pairs[index], training=other) for index, other in second.dissent)


def _as_a_server_shows(pair: Pair) -> Pair:
    """Of the trainer's results, only the logprob that it scored in the server's manner."""
    scored = pair.training
    shown = replace(scored, logprobs=scored.processed, digests=np.zeros_like(scored.digests))
    return replace(pair, training=shown)


def _summary(outcome: Outcome) -> dict[str, Any]:
    if not (launches := outcome.activity.launches):
        return dict(outcome.activity.events)
    summary = {
        "forward_passes": len(launches),
        "decode_steps": sum(launch.decode for launch in launches),
        "graph_replays": sum(launch.graph for launch in launches),
        "most_requests": max((launch.requests for launch in launches), default=0),
        "row_counts": ranges({launch.rows for launch in launches}),
        **outcome.activity.events,
    }
    if outcome.routing is not None:
        experts = np.unique(np.concatenate(outcome.routing))
        summary["experts_used"] = int((experts >= 0).sum())
    return summary
