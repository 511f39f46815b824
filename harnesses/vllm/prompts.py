"""Step vLLM through a job that asks for prompt logprobs, which take another path than samples."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from vllm import SamplingParams

from certify.protocol import Completion
from harnesses.common.readout import row_digests
from harnesses.vllm import compat
from harnesses.vllm.stepping import Stepper


class PromptStepper(Stepper):
    """A request's whole sequence is its prompt, and the one token that it draws is ignored."""

    def before_pass(self, upcoming: compat.Pass) -> None:
        super().before_pass(upcoming)
        self.sampled = []

    def _scheduled(self) -> ExitStack:
        stack = super()._scheduled()
        if (worker := self.internals.runner.prompt_logprobs_worker) is not None:
            watched = partial(self._watch, worker.compute_prompt_logprobs)
            stack.enter_context(compat.patched(worker, "compute_prompt_logprobs", watched))
        return stack

    def _watch(self, compute: Any, head: Callable[[Tensor], Tensor], *arguments: Any) -> Any:
        """vLLM puts all of the pass's rows through the head, a chunk at a time."""
        digests: list[int] = []

        def digested(hidden: Tensor) -> Tensor:
            logits = head(hidden)
            digests.extend(row_digests(logits[:, : self.vocabulary]).tolist())
            return logits

        result = compute(digested, *arguments)
        places = {request.id: index for index, request in enumerate(self.job.requests)}
        for (id, position), digest in zip(self.recorder.keys.tolist(), digests, strict=False):
            if position + 1 in (positions := self.job.requests[places[id]].positions):
                self.digests[places[id]][position + 1 - positions.start] = digest
        return result

    def _submit(self, index: int) -> None:
        params = SamplingParams(seed=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        prompt = {"prompt_token_ids": list(self.job.requests[index].sequence)}
        self.indices[self.engine.add_request(str(index), prompt, params)] = index

    def _completion(self, index: int, finished: Any) -> Completion:
        request = self.job.requests[index]
        entries = (finished.prompt_logprobs[at][request.sequence[at]] for at in request.positions)
        logprobs = np.array([entry.logprob for entry in entries], np.float32)
        return Completion(np.array(request.forced), logprobs, logprobs, self.digests[index])
