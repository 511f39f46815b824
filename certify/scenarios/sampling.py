"""Each way of processing logits, alone and together, whatever the config samples with."""

from typing import Any

from certify.protocol import Sampling, Schedule
from certify.scenarios.planner import Planner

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
    for name, settings in SETTINGS.items():
        requests = [planner.request(3 + index, 8) for index in range(12)]
        chosen = Sampling(seed=planner.workload.sampling.seed, **settings)
        planner.add(name, requests, Schedule(12), Schedule(5), sampling=chosen)
