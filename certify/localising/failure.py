"""Choose what to replay: the first failing scenario, and the rows of it worth watching."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from certify.comparison.bits import bits, common_prefix
from certify.config.schema import Role
from certify.localising.replay import Replay
from certify.protocol import Capabilities, Completion, Job, Schedule
from certify.running.jobs import Trial

BAD_ROWS = 16_384  # Watch this many rows of sequences that differ,
GOOD_ROWS = 2_048  # and this many of the others, which show when the fault does not strike.
MARGIN = 64  # Positions after a sequence's first bad token.


@dataclass(frozen=True)
class Failure:
    trial: Trial
    replays: list[Replay]
    drift: bool  # The sides agree, and both differ from their own results in an earlier trial.
    stale: bool  # Generation read cached keys that no job with these weights had computed.


def first_failure(trials: Sequence[Trial], generation: Capabilities) -> Failure | None:
    def generating(index: int, watched: dict[int, int]) -> Replay:
        """A warm job needs the jobs that warmed the cache."""
        trial, start = trials[index], index
        while start and trials[start].generation_job.schedule.warm:
            start -= 1
        jobs = [_generation_job(each, generation.forcing) for each in trials[start : index + 1]]
        tied = trial.scenario.tied_routers
        return Replay("generation", jobs[-1], watched, tuple(jobs[:-1]), tied)

    for index, trial in enumerate(trials):
        generated, scored = trial.generated, trial.scored
        pairs = [*enumerate(scored.completions), *generated.dissent, *scored.dissent]
        if bad := first_bad((n, generated.completions[n], other) for n, other in pairs):
            watched = _watched(trial.scoring_job, bad)
            scoring = Replay(
                "training", trial.scoring_job, watched, (), trial.scenario.tied_routers
            )
            hit = generated.activity.events["cache_hit_tokens"] > 0
            stale = hit and index == 0 and trial.generation_job.schedule.warm
            return Failure(trial, [generating(index, watched), scoring], False, stale)

    firsts: dict[int, tuple[int, Completion]] = {}
    for index, trial in enumerate(trials):
        requests = trial.scoring_job.requests
        for request, completion in zip(requests, trial.generated.completions, strict=True):
            firsts.setdefault(request.id, (index, completion))
        completions = enumerate(trial.generated.completions)
        if bad := first_bad((n, firsts[requests[n].id][1], each) for n, each in completions):
            watched = _watched(trial.scoring_job, bad)
            earlier = generating(firsts[requests[min(bad)].id][0], watched)
            later = replace(generating(index, watched), restart=trial.scenario.fresh_process)
            return Failure(trial, [earlier, later], True, False)
    return None


def alone(role: Role, failed: Replay, sequence: tuple[int, ...], position: int) -> Replay:
    """The row at `position` once more, with no neighbours: in a prefill, and in a decode step."""
    request = replace(failed.job.requests[0], arrival=0)
    cuts = [position + 1] + [position] * (role == "generation" and position > 0)
    requests = [
        replace(
            request,
            id=number,
            prompt=sequence[:cut],
            new_tokens=position + 2 - cut,
            forced=sequence[cut : position + 2] if request.forced else None,
        )
        for number, cut in enumerate(cuts)
    ]
    job = Job(requests, failed.job.sampling, Schedule(1))
    return Replay(role, job, dict.fromkeys(range(len(cuts)), position + 1), (), failed.tied)


def _generation_job(trial: Trial, forcing: bool) -> Job:
    job = trial.generation_job
    return replace(job, requests=trial.scoring_job.requests) if forcing else job


def first_bad(pairs: Iterable[tuple[int, Completion, Completion]]) -> dict[int, int]:
    """For each request that differs, by its index, the first new token that does."""
    found: dict[int, int] = {}
    for index, first, second in pairs:
        shared = common_prefix(first.tokens, second.tokens)
        unequal = np.zeros(min(shared + 1, len(first.tokens), len(second.tokens)), bool)
        unequal |= first.digests[: len(unequal)] != second.digests[: len(unequal)]
        for name in "logprobs", "processed":
            values = (bits(getattr(each, name))[:shared] for each in (first, second))
            unequal[:shared] |= np.not_equal(*values)
        if unequal.any():
            found[index] = min(int(unequal.argmax()), found.get(index, len(unequal)))
    return found


def _watched(job: Job, bad: dict[int, int]) -> dict[int, int]:
    """How many leading positions to watch, by request id."""
    watched: dict[int, int] = {}
    good = [index for index in range(len(job.requests)) if index not in bad]
    for indices, budget in (sorted(bad, key=bad.__getitem__), BAD_ROWS), (good, GOOD_ROWS):
        for index in indices:
            request = job.requests[index]
            new = min(request.new_tokens, bad.get(index, request.new_tokens) + MARGIN)
            length = len(request.prompt) + new - 1
            if length <= budget or not watched:
                watched[request.id] = length
                budget -= length
    return watched
