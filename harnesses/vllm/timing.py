"""Time vLLM's engine as its `LLM` class drives it, with its own sampler."""

from typing import Any

import torch

from certify.protocol import Job, Lap, UsageError, Work
from harnesses.common.timing import Stopwatch
from harnesses.vllm import compat
from harnesses.vllm.stepping import drop_prefix_cache, sampling_params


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
        self.stopwatch = Stopwatch(job, self.device)
        for index, request in enumerate(job.requests):
            params = sampling_params(job.sampling, max_tokens=request.new_tokens)
            self.engine.add_request(str(index), {"prompt_token_ids": list(request.prompt)}, params)
        tokens = 0
        while self.engine.has_unfinished_requests():
            tokens += sum(len(output.outputs[0].token_ids) for output in self.engine.step())
        assert tokens == job.tokens, "vLLM ended a request early"
        return self.stopwatch.stop()

    def _before_pass(self, upcoming: compat.Pass) -> None:
        rows = int((upcoming.ends - upcoming.starts).sum())
        self.stopwatch.before_pass(len(upcoming.names), rows, upcoming.graph)
