"""Each way of processing logits, alone and together, whatever the config samples with."""

from functools import partial
from typing import Any

import numpy as np

from certify.protocol import Outcome, Sampling, Schedule
from certify.scenarios.planner import Planner

ROUNDING = 1e-3
# No temperature is a power of two, by which dividing would be exact.
SETTINGS: dict[str, dict[str, Any]] = {
    "plain-sampling": {},
    "temperature": {"temperature": 0.7},
    "top-k": {"top_k": 20},
    "top-p": {"top_p": 0.9},
    "temperature-and-truncation": {"temperature": 1.3, "top_k": 200, "top_p": 0.8},
    "greedy": {"top_k": 1},
}


def sampling(planner: Planner) -> None:
    engine = planner.workload.capabilities["generation"]
    for name, settings in SETTINGS.items():
        requests = [planner.request(3 + index, 8) for index in range(12)]
        chosen = Sampling(seed=planner.workload.sampling.seed, **settings)
        if chosen.top_k and chosen.top_p < 1 and not engine.top_k_with_top_p:
            planner.skip(name, "the generation engine refuses top-k together with top-p")
            continue
        audit = partial(_audit, chosen)
        planner.add(name, requests, Schedule(12), Schedule(5), sampling=chosen, audit=audit)


def _audit(sampling: Sampling, outcome: Outcome) -> list[str]:
    """The sides also agree when both ignore a setting."""
    # Without a temperature, this is the share of the probability that truncation kept.
    kept = np.exp(np.concatenate([it.logprobs - it.processed for it in outcome.completions]))
    if sampling.processes and (np.abs(kept - 1) < ROUNDING).all():
        return ["the sampling settings changed no logprob"]
    if sampling.top_k is None and sampling.top_p < 1 and (kept < sampling.top_p - ROUNDING).any():
        return ["top-p kept less than its share of the probability"]
    return []
