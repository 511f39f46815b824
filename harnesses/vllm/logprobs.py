"""Make vLLM's sampler scale, truncate and normalise logits as the invariant kernels do."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import Kernels, truncate


def install(sampler: Any, kernels: Kernels) -> None:
    sampler.install(_truncate, partial(_token_logprobs, kernels))


def _truncate(logits: Tensor, params: list[Any]) -> Tensor:
    groups = defaultdict(list)
    for row, given in enumerate(params):
        if given and (given.top_k > 0 or given.top_p < 1):
            groups[given.top_k if given.top_k > 0 else None, given.top_p].append(row)
    if groups:
        logits = logits.to(torch.float32, copy=True)
    for limits, members in groups.items():
        logits[members] = truncate(logits[members], 1.0, *limits)
    return logits


def _token_logprobs(kernels: Kernels, logits: Tensor, tokens: Tensor) -> Tensor:
    return torch.stack([kernels.logprobs(logits, column) for column in tokens.unbind(1)], 1)
