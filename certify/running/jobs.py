"""Hand scenarios to the two sides, and check that what comes back is what was asked for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from certify.comparison.bits import Comparison, common_prefix
from certify.errors import Inconclusive
from certify.protocol import Activity, Job, Outcome
from certify.report.evidence import Evidence, Pair
from certify.report.schema import Control
from certify.running.worker import Worker
from certify.scenarios.expectations import DECODED, TEACHER_FORCED
from certify.scenarios.scenario import Scenario

# Where an engine cannot be forced, schedules must share this many sampled tokens of a request.
MIN_COMMON_TOKENS = 8
DTYPES = {"tokens": np.int64, "logprobs": np.float32, "processed": np.float32, "digests": np.int64}


def run_job(worker: Worker, method: str, job: Job) -> Outcome:
    outcome: Outcome = worker.call(method, job)
    if len(outcome.completions) != len(job.requests):
        raise Inconclusive(
            f"{worker.name} answered {len(outcome.completions)} of {len(job.requests)} requests"
        )
    for request, completion in zip(job.requests, outcome.completions, strict=True):
        for name, dtype in DTYPES.items():
            values = getattr(completion, name)
            if values.dtype != dtype or values.shape != (request.new_tokens,):
                raise Inconclusive(
                    f"{worker.name} returned {name} as {values.dtype}{list(values.shape)}, "
                    f"not {np.dtype(dtype)}[{request.new_tokens}]"
                )
        if request.forced is not None and tuple(completion.tokens.tolist()) != request.forced:
            raise Inconclusive(f"{worker.name} did not follow the tokens that it was given")
    return outcome


@dataclass(frozen=True)
class Generated:
    scenario: Scenario
    outcome: Outcome
    unmet: list[str]

    def scoring_job(self) -> Job:
        scenario = self.scenario
        requests = [
            replace(request, forced=tuple(completion.tokens.tolist()))
            for request, completion in zip(scenario.requests, self.outcome.completions, strict=True)
        ]
        return Job(requests, scenario.sampling, scenario.scoring)

    def describe(self, scoring: Activity) -> dict[str, Any]:
        """The scenario's entry in the report, less what follows from the evidence."""
        activities = {"generation": self.outcome.activity, "training": scoring}
        expectations = [DECODED, TEACHER_FORCED, *self.scenario.expectations]
        unmet = [it.complaint for it in expectations if not it.holds(activities[it.role])]
        observed = {role: _summary(activity) for role, activity in activities.items()}
        return {"name": self.scenario.name, "observed": observed, "unmet": self.unmet + unmet}


class Generator:
    """Samples each request once. Later scenarios force those tokens through decode."""

    def __init__(self, forcing: bool) -> None:
        self.forcing = forcing
        self.sampled: dict[int, tuple[int, ...]] = {}

    def generate(self, worker: Worker, scenario: Scenario) -> Generated:
        requests = scenario.requests
        if self.forcing:
            requests = [replace(it, forced=self.sampled.get(it.id, it.forced)) for it in requests]
        outcome = run_job(worker, "generate", Job(requests, scenario.sampling, scenario.generation))
        unmet = []
        for request, completion in zip(requests, outcome.completions, strict=True):
            first = self.sampled.setdefault(request.id, tuple(completion.tokens.tolist()))
            shared = common_prefix(np.array(first), completion.tokens)
            if shared < min(MIN_COMMON_TOKENS, len(first)):
                unmet.append(f"request {request.id} repeated only {shared} of its tokens")
        return Generated(scenario, outcome, unmet)


def pair_up(job: Job, first: Outcome, second: Outcome, scenario: int, step: int) -> list[Pair]:
    return [
        Pair(scenario, step, request.id, request.prompt, *completions)
        for request, *completions in zip(
            job.requests, first.completions, second.completions, strict=True
        )
    ]


def run_control(worker: Worker, job: Job, clean: Outcome) -> Control:
    """Score a job again with a difference planted, and compare it like any other result."""
    planted = run_job(worker, "score", replace(job, control=True))
    seen = Comparison(Evidence.from_pairs(pair_up(job, clean, planted, 0, 0))).tokens()
    return Control(
        compared=seen.compared, mismatched=seen.mismatched, rows_mismatched=seen.rows_mismatched
    )


def _summary(activity: Activity) -> dict[str, Any]:
    launches = activity.launches
    return {
        "forward_passes": len(launches),
        "decode_steps": sum(launch.decode for launch in launches),
        "most_requests": max((launch.requests for launch in launches), default=0),
        "most_rows": max((launch.rows for launch in launches), default=0),
        **activity.events,
    }
