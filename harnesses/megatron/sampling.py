"""Megatron's own temperature, top-k and top-p, for `native` and `stock`."""

from typing import Any

import numpy as np
from megatron.core.inference.sampling.torch_sampling import TorchSampling
from megatron.core.inference.sampling_params import SamplingParams
from torch import Tensor

from certify.protocol import Sampling

HAS_FILTERS = hasattr(TorchSampling, "filter_logits")  # Older releases filter only as they draw.


def truncate(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """The engine keeps its settings in float32. Only a trainer is asked for both limits."""
    temperature, top_p = np.array([temperature, top_p], np.float32).tolist()
    logits = TorchSampling.filter_logits(
        logits.float(), temperature, _top_k(top_k, logits.shape[1]), 0.0
    )
    return TorchSampling.filter_logits(logits, 1.0, 0, top_p) if top_p < 1 else logits


def returning_logprobs(sampling: Sampling, vocabulary: int, new_tokens: int) -> Any:
    return SamplingParams(
        temperature=sampling.temperature,
        top_k=_top_k(sampling.top_k, vocabulary),
        top_p=sampling.top_p if sampling.top_p < 1 else 0.0,
        return_log_probs=True,
        skip_prompt_log_probs=True,
        num_tokens_to_generate=new_tokens,
        termination_id=-1,
    )


def _top_k(top_k: int | None, vocabulary: int) -> int:
    return top_k if top_k and top_k < vocabulary else 0
