"""The samples of a GRPO step, and their advantages."""

from collections.abc import Sequence

import numpy as np

from certify.core.schema import Grpo
from certify.protocol import Completion, Request, Schedule
from certify.scenarios.scenario import Scenario, Workload

FIRST_ID = 1 << 40  # Past every suite's requests.
RESCORING = Schedule(batch_size=3)
# The update batches differently again, so that three schedules must agree.
UPDATE = Schedule(batch_size=2, gradients=True)


def rollouts(workload: Workload, grpo: Grpo, step: int) -> Scenario:
    """A group of samples for each of this step's prompts."""
    count = grpo.prompts_per_step * grpo.group_size
    requests = [
        Request(
            FIRST_ID + index,
            workload.prompts[index // grpo.group_size % len(workload.prompts)],
            workload.sampling.max_new_tokens,
        )
        for index in range(step * count, (step + 1) * count)
    ]
    return Scenario("rollouts", requests, workload.sampling, Schedule(count, warm=True), RESCORING)


def advantages(samples: Sequence[Completion], group_size: int) -> list[float]:
    """Rewards, standardised within each group.

    The reward is the mean of the token ids modulo 97: it teaches nothing, but needs no tokenizer,
    and different samples almost never tie.
    """
    rewards = np.array([(sample.tokens % 97).mean() for sample in samples]).reshape(-1, group_size)
    centred = rewards - rewards.mean(1, keepdims=True)
    return (centred / (rewards.std(1, keepdims=True) + 1e-6)).ravel().tolist()
