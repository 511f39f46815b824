"""Time vLLM's engine as its `LLM` class drives it, with its own sampler."""

from typing import Any

import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from certify.protocol import Job, Lap, UsageError, Work
from harnesses.common.timing import Stopwatch
from harnesses.vllm import compat
from harnesses.vllm.stepping import drop_prefix_cache


class Timer:
    stopwatch: Stopwatch

    def __init__(self, engine: Any, internals: compat.Internals, device: torch.device) -> None:
        self.engine, self.device = engine, device
        internals.before_each_pass(self._before_pass)

    def run(self, job: Job) -> dict[Work, Lap]:
        length, limit = job.requests[0].positions.stop, self.engine.model_config.max_model_len
        if length > limit:
            raise UsageError(
                f"The bench's sequences have {length:,} tokens, but vLLM's max_model_len is "
                f"{limit:,}. Raise generation.options.max_model_len."
            )
        drop_prefix_cache(self.engine)
        self.stopwatch, sampling = Stopwatch(job, self.device), job.sampling
        for index, request in enumerate(job.requests):
            params = SamplingParams(
                temperature=sampling.temperature,
                top_k=sampling.top_k or 0,
                top_p=sampling.top_p,
                max_tokens=request.new_tokens,
                ignore_eos=True,
                logprobs=0,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            self.engine.add_request(str(index), {"prompt_token_ids": list(request.prompt)}, params)
        tokens = 0
        while self.engine.has_unfinished_requests():
            tokens += sum(len(output.outputs[0].token_ids) for output in self.engine.step())
        assert tokens == job.tokens, "vLLM ended a request early"
        return self.stopwatch.stop()

    def _before_pass(self, upcoming: compat.Pass) -> None:
        rows = int((upcoming.ends - upcoming.starts).sum())
        self.stopwatch.before_pass(len(upcoming.names), rows, upcoming.graph)
