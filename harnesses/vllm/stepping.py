"""Step vLLM's engine through one job, and note what it does."""

from collections import deque
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from certify.protocol import Completion, Job, Launch, Progress, Sampling, UsageError
from harnesses.common.readout import PAST_A_STOP, Readout, row_digests
from harnesses.common.recorder import Recorder
from harnesses.vllm import compat

# Steps in a row that run no pass, after which the scheduler has evidently given up.
IDLE_STEPS = 64


class Stepper:
    """Tokens and the logprobs of `logprobs_mode` are read from the engine's outputs, as users do.

    vLLM returns one kind of logprob. The other kind comes from the same function of its sampler.
    """

    def __init__(self, engine: Any, internals: compat.Internals, recorder: Recorder) -> None:
        self.engine, self.internals, self.recorder = engine, internals, recorder
        self.job: Job = recorder.job
        self.vocabulary = engine.model_config.get_vocab_size()
        self.returns_raw = engine.model_config.logprobs_mode == "raw_logprobs"
        # vLLM's sampler has applied the temperature and truncation to the logits that this sees.
        self.readout = Readout(Sampling(seed=self.job.sampling.seed), self.vocabulary, None)
        self.indices: dict[str, int] = {}  # From vLLM's name of a request to its place in the job.
        self.started: set[str] = set()
        self.sampled: list[tuple[int, int, int]] = []  # Of this pass: logits row, request, step.
        counts = [request.new_tokens for request in self.job.requests]
        self.tokens = [np.full(count, -1, np.int64) for count in counts]
        self.other_logprobs = [np.full(count, np.nan, np.float32) for count in counts]
        self.digests = [np.zeros(count, np.int64) for count in counts]

    def run(self, progress: Progress) -> list[Completion | None]:
        """A pipeline stage before the last has no results."""
        self._check_lengths()
        requests, launches = self.job.requests, self.recorder.activity.launches
        waiting = deque(sorted(range(len(requests)), key=lambda index: requests[index].arrival))
        completions: list[Completion | None] = [None] * len(requests)
        step = idle = 0
        with self._scheduled():
            while waiting or self.engine.has_unfinished_requests():
                if not self.engine.has_unfinished_requests():
                    step = max(step, requests[waiting[0]].arrival)
                while waiting and requests[waiting[0]].arrival <= step:
                    self._submit(waiting.popleft())
                before = len(launches)
                for output in self.engine.step():
                    if output.finished and output.outputs[0].finish_reason == "stop":
                        self.recorder.activity.events["stops"] += 1
                    if output.finished and self.internals.sampler:
                        index = int(output.request_id)
                        completions[index] = self._completion(index, output)
                ran = len(launches) > before
                progress(len(self.sampled) if ran else 0)
                step, idle = step + 1, 0 if ran else idle + 1
                if idle > IDLE_STEPS:
                    raise RuntimeError("vLLM's scheduler holds requests that it never runs")
        return completions

    def before_pass(self, upcoming: compat.Pass) -> None:
        events, requests = self.recorder.activity.events, self.job.requests
        for name, cached in upcoming.admitted.items():
            events["preemptions"] += name in self.started
            events["cache_hit_tokens"] += 0 if name in self.started else cached
            self.started.add(name)
        starts, ends = upcoming.starts, upcoming.ends
        counts, decodes = ends - starts, starts >= upcoming.known
        continues = np.array([name not in upcoming.admitted for name in upcoming.names])
        events["prefill_chunks"] += int((continues & ~decodes).sum())
        rows = int(counts.sum())
        events["padding_rows"] += upcoming.padded_rows - rows

        indices = [self.indices[name] for name in upcoming.names]
        keys = np.full((upcoming.padded_rows, 2), -1, np.int64)
        keys[:rows, 0] = np.repeat([requests[index].id for index in indices], counts)
        keys[:rows, 1] = np.arange(rows) + np.repeat(ends - counts.cumsum(), counts)
        # Every request gets a row of logits, but vLLM discards that of an unfinished prefill.
        self.sampled = [
            (row, index, int(ends[row]) - len(requests[index].prompt))
            for row, index in enumerate(indices)
            if upcoming.known[row] <= ends[row] < requests[index].positions.stop
        ]
        launch = Launch(
            requests=len(indices),
            rows=rows,
            decode=bool(decodes.any()),
            prefill=bool((counts > 1).any()),
            graph=upcoming.graph,
        )
        self.recorder.launch(launch, keys)

    def draw(self, logits: torch.Tensor, processed: torch.Tensor) -> torch.Tensor:
        tokens = torch.zeros(len(logits), dtype=torch.int64, device=logits.device)
        if not self.sampled:
            return tokens
        rows = torch.tensor([row for row, _, _ in self.sampled], device=logits.device)
        steps = [(self.job.requests[index], step) for _, index, step in self.sampled]
        tokens[rows] = self.readout.choose(processed[rows], steps)
        assert self.internals.sampler
        unreturned = processed if self.returns_raw else logits
        other = self.internals.sampler.logprobs(unreturned, tokens)[rows]
        columns = tokens[rows], other, row_digests(logits[rows, : self.vocabulary])
        stores: list[list[Any]] = [self.tokens, self.other_logprobs, self.digests]
        for store, column in zip(stores, columns, strict=True):
            for (_, index, step), value in zip(self.sampled, column.cpu().numpy(), strict=True):
                store[index][step] = value
        return tokens

    def _check_lengths(self) -> None:
        longest = max(request.positions.stop for request in self.job.requests)
        if longest > (limit := self.engine.model_config.max_model_len):
            raise UsageError(
                f"The suite has a sequence of {longest:,} tokens, but vLLM's max_model_len is "
                f"{limit:,}. Raise generation.options.max_model_len, or leave it unset."
            )

    def _scheduled(self) -> ExitStack:
        schedule, internals, stack = self.job.schedule, self.internals, ExitStack()
        if not schedule.warm:
            drop_prefix_cache(self.engine)
        stack.enter_context(internals.at_most_requests(schedule.batch_size))
        if schedule.token_budget:
            stack.enter_context(internals.at_most_rows(schedule.token_budget))
        if schedule.cache_tokens:
            block = self.engine.vllm_config.cache_config.block_size
            attention, recurrent = internals.cache_groups()
            blocks = -(-schedule.cache_tokens // block) * attention
            blocks += schedule.batch_size * recurrent  # One holds a state, whatever the length.
            stack.enter_context(internals.at_most_blocks(blocks))
        if not schedule.graphs:
            stack.enter_context(internals.without_graphs())
        return stack

    def _submit(self, index: int) -> None:
        request = self.job.requests[index]
        params = sampling_params(
            self.job.sampling,
            seed=0,  # Any seed keeps vLLM from a fused sampler that returns no truncated logits.
            max_tokens=request.new_tokens + PAST_A_STOP * request.stops,
            stop_token_ids=[request.sequence[-1]] if request.stops else None,
        )
        prompt = {"prompt_token_ids": list(request.prompt)}
        self.indices[self.engine.add_request(str(index), prompt, params)] = index

    def _completion(self, index: int, finished: Any) -> Completion:
        tokens, output = self.tokens[index], finished.outputs[0]
        if list(output.token_ids) != tokens.tolist():
            request = self.job.requests[index]
            raise RuntimeError(
                f"vLLM returned other tokens than were drawn for request {request.id}"
            )
        entries = zip(output.logprobs, output.token_ids, strict=True)
        returned = np.array([entry[token].logprob for entry, token in entries], np.float32)
        pair = returned, self.other_logprobs[index]
        raw, processed = pair if self.returns_raw else pair[::-1]
        return Completion(tokens, raw, processed, self.digests[index])


def drop_prefix_cache(engine: Any) -> None:
    if not engine.reset_prefix_cache():
        raise RuntimeError("vLLM did not empty its prefix cache")


def sampling_params(sampling: Sampling, **own: Any) -> SamplingParams:
    return SamplingParams(
        temperature=sampling.temperature,
        top_k=sampling.top_k or 0,
        top_p=sampling.top_p,
        ignore_eos=True,
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        **own,
    )
