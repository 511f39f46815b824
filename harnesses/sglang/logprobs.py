"""Make SGLang return the invariant kernels' logprobs, of sampled tokens and of prompts."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers import sampler as sampling
from torch import Tensor

from harnesses.kernels import Kernels
from harnesses.sglang import compat


def returns_raw() -> bool:
    """Otherwise a sampled token's logprob is after the temperature, and before top-k and top-p."""
    return bool(sampling.SGLANG_RETURN_ORIGINAL_LOGPROB)


def install(kernels: Kernels, sampler: Any, head: Any) -> None:
    compat.wrap(sampler, "forward", partial(_sample, kernels))
    prompts = head.input_logprob_processor
    compat.wrap(prompts, "forward", partial(_score_prompts, kernels))
    # With that memory, it would copy its own results to the host as it goes.
    compat.replace(prompts, "_can_borrow_logprob_memory", lambda **_: False)


def _sample(
    kernels: Kernels, original: Any, output: Any, info: Any, wanted: bool, *rest: Any
) -> Tensor:
    if not wanted:
        return original(output, info, wanted, *rest)
    logits = output.next_token_logits  # The sampler overwrites them.
    kept = logits.clone() if returns_raw() else logits.float() / info.temperatures
    tokens = original(output, info, wanted, *rest)
    compat.replace(output, "next_token_logprobs", kernels.logprobs(kept, tokens))
    return tokens


def _score_prompts(kernels: Kernels, original: Any, **arguments: Any) -> Any:
    states, scored = arguments["pruned_states"], arguments["input_logprob_indices"]
    tokens = scored.new_zeros(len(states))
    tokens[scored] = arguments["logits_metadata"].extend_input_logprob_token_ids_gpu.long()
    logprobs = states.new_empty(len(states), dtype=torch.float32)

    def score(rows: slice, logits: Tensor) -> None:
        logprobs[rows] = kernels.logprobs(logits, tokens[rows])

    result, last_logits = compat.watch_prompt_logits(original, score, **arguments)
    compat.replace(result, "token_logprobs", logprobs[scored])
    return result, last_logits
