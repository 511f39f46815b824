"""Make vLLM's sampler scale, truncate and normalise logits as the invariant kernels do."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from harnesses.common.forwards import Invariant, is_replaced
from harnesses.kernels import Kernels, truncate
from harnesses.vllm import compat


def install(sampler: Any, kernels: Kernels, device: torch.device) -> None:
    # By request slot, as the user gave them: vLLM's own copy of top_p is rounded to float32.
    truncations: dict[int, tuple[int | None, float]] = defaultdict(lambda: (None, 1.0))

    def add_request(original: Any, slot: int, params: Any) -> None:
        original(slot, params)
        truncations[slot] = params.top_k if params.top_k > 0 else None, params.top_p

    def apply_temperature(logits: Tensor, rows: Tensor, slots: Any) -> None:
        """A true division, where vLLM's Triton kernel approximates. Zero stands for greedy."""
        stored = sampler.sampling_states.temperature
        temperatures = getattr(stored, "gpu", stored)[rows, None]
        logits /= temperatures.masked_fill(temperatures == 0, 1)

    def sample(
        original: Any, logits: Tensor, rows: Tensor, slots: Any, *rest: Any, **_: Any
    ) -> Any:
        groups = defaultdict(list)
        for row, slot in enumerate(slots.tolist()):
            groups[truncations[slot]].append(row)
        groups.pop((None, 1.0), None)
        if groups:
            logits = logits.to(torch.float32, copy=True)
        for limits, members in groups.items():
            logits[members] = truncate(logits[members], 1.0, *limits)
        # With the positions, but nothing left to truncate, and no fused sampler.
        return original(logits, rows, slots, rest[0], None, None, False, False)

    compat.wrap(sampler, "add_request", add_request)
    compat.replace(sampler.sampling_states, "apply_temperature", Invariant(apply_temperature))
    compat.wrap(sampler, "_sample_random", sample)
    for module in compat.logprob_users(device):
        compat.replace(module, "compute_token_logprobs", Invariant(_token_logprobs, kernels))


def is_installed(sampler: Any, device: torch.device) -> bool:
    return is_replaced(sampler.sampling_states, "apply_temperature") and all(
        is_replaced(module, "compute_token_logprobs") for module in compat.logprob_users(device)
    )


def _token_logprobs(kernels: Kernels, logits: Tensor, tokens: Tensor) -> Tensor:
    return torch.stack([kernels.logprobs(logits, column) for column in tokens.unbind(1)], 1)
