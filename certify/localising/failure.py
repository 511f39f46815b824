"""Choose what to replay: the first failing scenario, and the rows of it worth watching."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from certify.comparison.bits import bits, common_prefix
from certify.core.schema import ROLES, Config, Role
from certify.localising.replay import Replay
from certify.protocol import Completion, Job, Schedule
from certify.running.jobs import Exchange

BAD_ROWS = 16_384  # Watch this many rows of sequences that differ,
GOOD_ROWS = 2_048  # and this many of the others, which show when the fault does not strike.
MARGIN = 64  # Positions after a sequence's first bad token.


@dataclass(frozen=True)
class Failure:
    exchange: Exchange
    replays: list[Replay]
    drift: tuple[Role, ...] = ()  # The sides that differ from their results in an earlier exchange.
    stale: bool = False  # Generation read cached keys that no job with these weights computed.
    # If the exchange ran in a new process: an earlier one's jobs, and the results that they had.
    before: Sequence[tuple[Replay, list[Completion]]] = ()


def first_failure(exchanges: Sequence[Exchange], config: Config, forcing: bool) -> Failure | None:
    """Unlike kernels differ from the first layer on, and would hide that generation drifts."""
    generation, training = config.generation, config.training
    alike = generation.stack == training.stack and (
        generation.stack == "invariant" or generation.engine == training.engine
    )
    for find in (_mismatch, _drift) if alike else (_drift, _mismatch):
        if failure := find(exchanges, forcing):
            return replace(failure, before=_before(exchanges, failure, forcing))
    return None


def both_sides(
    exchanges: Sequence[Exchange], watched: dict[int, int], forcing: bool
) -> list[Replay]:
    """The last exchange's generation, and its scoring."""
    job, tied = exchanges[-1].scoring_job, exchanges[-1].scenario.tied_routers
    return [_generating(exchanges, watched, forcing), Replay("training", job, watched, (), tied)]


def _before(
    exchanges: Sequence[Exchange], failure: Failure, forcing: bool
) -> list[tuple[Replay, list[Completion]]]:
    """The first exchange with a request that the failure shares."""
    if not failure.exchange.scenario.fresh_process:
        return []
    for index, exchange in enumerate(exchanges):
        if any(it.id in failure.replays[-1].watched for it in exchange.scoring_job.requests):
            results = exchange.generated.completions, exchange.scored.completions
            return list(zip(both_sides(exchanges[: index + 1], {}, forcing), results, strict=True))
    return []


def _mismatch(exchanges: Sequence[Exchange], forcing: bool) -> Failure | None:
    for index, exchange in enumerate(exchanges):
        generated, scored = exchange.generated, exchange.scored
        pairs = [*enumerate(scored.completions), *generated.dissent, *scored.dissent]
        if bad := first_bad((n, generated.completions[n], other) for n, other in pairs):
            hit = generated.activity.events["cache_hit_tokens"] > 0
            stale = hit and index == 0 and exchange.generation_job.schedule.warm
            replays = both_sides(
                exchanges[: index + 1], _watched(exchange.scoring_job, bad), forcing
            )
            return Failure(exchange, replays, stale=stale)
    return None


def _drift(exchanges: Sequence[Exchange], forcing: bool) -> Failure | None:
    firsts: dict[int, tuple[int, Completion]] = {}
    for index, exchange in enumerate(exchanges):
        requests = exchange.scoring_job.requests
        for request, completion in zip(requests, exchange.generated.completions, strict=True):
            firsts.setdefault(request.id, (index, completion))
        completions = list(enumerate(exchange.generated.completions))
        if bad := first_bad((n, firsts[requests[n].id][1], each) for n, each in completions):
            watched, first = _watched(exchange.scoring_job, bad), firsts[requests[min(bad)].id][0]
            earlier, later = (
                _generating(exchanges[: n + 1], watched, forcing) for n in (first, index)
            )
            later = replace(later, restart=exchange.scenario.fresh_process)
            together = not first_bad(
                (n, it, exchange.scored.completions[n]) for n, it in completions
            )
            return Failure(exchange, [earlier, later], drift=ROLES if together else ("generation",))
    return None


def _generating(exchanges: Sequence[Exchange], watched: dict[int, int], forcing: bool) -> Replay:
    """The last exchange's generation. A warm job needs the jobs that warmed the cache."""
    start = len(exchanges) - 1
    while start and exchanges[start].generation_job.schedule.warm:
        start -= 1
    jobs = [_generation_job(each, forcing) for each in exchanges[start:]]
    tied = exchanges[-1].scenario.tied_routers
    return Replay("generation", jobs[-1], watched, tuple(jobs[:-1]), tied)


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


def _generation_job(exchange: Exchange, forcing: bool) -> Job:
    job = exchange.generation_job
    return replace(job, requests=exchange.scoring_job.requests) if forcing else job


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
