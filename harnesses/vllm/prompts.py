"""Step vLLM through a job that asks for prompt logprobs, which take another path than samples."""

from contextlib import ExitStack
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
        stack.enter_context(self.internals.watching_prompts(self._digest))
        return stack

    def _digest(self, first_row: int, logits: Tensor) -> None:
        keys = self.recorder.keys[first_row : first_row + len(logits)].tolist()
        digests = row_digests(logits[:, : self.vocabulary]).tolist()
        places = {request.id: index for index, request in enumerate(self.job.requests)}
        for (id, position), digest in zip(keys, digests, strict=True):
            if position + 1 in (positions := self.job.requests[places[id]].positions):
                self.digests[places[id]][position + 1 - positions.start] = digest

    def _submit(self, index: int) -> None:
        params = SamplingParams(seed=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        prompt = {"prompt_token_ids": list(self.job.requests[index].sequence)}
        self.indices[self.engine.add_request(str(index), prompt, params)] = index

    def _completion(self, index: int, finished: Any) -> Completion:
        request = self.job.requests[index]
        entries = (finished.prompt_logprobs[at][request.sequence[at]] for at in request.positions)
        logprobs = np.array([entry.logprob for entry in entries], np.float32)
        return Completion(np.array(request.forced), logprobs, logprobs, self.digests[index])
