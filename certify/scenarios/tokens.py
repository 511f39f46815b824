"""Token ids that an engine or a trainer may treat otherwise than the rest."""

from dataclasses import replace

from certify.protocol import Request, Sampling, Schedule
from certify.scenarios import expectations as expect
from certify.scenarios.planner import Planner

MOST_IDS = 8


def special_tokens(planner: Planner) -> None:
    """Each id within and at the end of a prompt, and of a response."""
    requests = []
    for index, id in enumerate(planner.workload.special[:MOST_IDS]):
        prompt = (*planner.noise(3 + index), id, *planner.noise(2), id)
        requests.append(_forced(planner, prompt, (*planner.noise(1), id, *planner.noise(3), id)))
    together = Schedule(min(len(requests), planner.most_requests))
    planner.add("special-tokens", requests, together, Schedule(4), sampling=_plain(planner))


def stopping(planner: Planner) -> None:
    """A scheduler that runs ahead has begun a request's next step by the time that it stops."""
    end, requests = planner.workload.special[0], []
    for length in 1, 2, 5, 9:
        response = (*(id for id in planner.noise(length) if id != end), end)
        requests.append(replace(_forced(planner, planner.noise(6), response), stops=True))
    stopped = expect.counted("generation", "stops", "a request did not stop", len(requests))
    together = Schedule(min(len(requests), planner.most_requests))
    planner.add("stopping", requests, together, Schedule(2), [stopped], sampling=_plain(planner))


def prompt_logprobs(planner: Planner) -> None:
    """vLLM computes these apart from the sampler's, 1,024 rows at a time."""
    lengths = [min(length, planner.context - 2) for length in (5, 130, 1100)]
    requests = [_forced(planner, planner.noise(1), planner.noise(it)) for it in lengths]
    chunks = planner.has("generation", "chunked_prefill") and sum(lengths) > 1061
    schedule = Schedule(len(requests), token_budget=1061 if chunks else None, prompt_logprobs=True)
    planner.add("prompt-logprobs", requests, schedule, sampling=_plain(planner))


def _forced(planner: Planner, prompt: tuple[int, ...], response: tuple[int, ...]) -> Request:
    forcing = planner.workload.capabilities["generation"].forcing
    return replace(planner.request(prompt, len(response)), forced=response if forcing else None)


def _plain(planner: Planner) -> Sampling:
    """Truncation would give most forced tokens a logprob of -inf."""
    return Sampling(seed=planner.workload.sampling.seed)
