"""Generation: one job through Megatron's dynamic engine, a step at a time."""

from collections import deque
from contextlib import AbstractContextManager
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.inference.sampling_params import SamplingParams

from certify.protocol import Completion, Launch
from harnesses.common.distributed import rotated
from harnesses.common.readout import PAST_A_STOP, join, split
from harnesses.megatron.compat.engine import Pass, limited, observed
from harnesses.megatron.passes import Passes
from harnesses.megatron.sampling import returning_logprobs


class Generation:
    """With `own_logprobs`, those of `logprobs_mode` are read from the engine's finished requests.

    Megatron returns one kind. The other comes from the same functions of its sampler.
    """

    def __init__(
        self, engine: Any, passes: Passes, device: torch.device, own_logprobs: bool
    ) -> None:
        self.engine, self.passes, self.device = engine, passes, device
        self.own_logprobs = own_logprobs
        self.job, self.events = passes.recorder.job, passes.recorder.activity.events
        # The engine's ids have 32 bits, so it knows a request by its place in the job.
        self.requests = dict(enumerate(self.job.requests))
        self.steps: dict[int, list[Completion]] = {id: [] for id in self.requests}
        self.finished: dict[int, Completion] = {}
        self.reached = dict.fromkeys(self.requests, 0)  # The positions computed so far.

    def run(self) -> list[Completion]:
        engine, schedule = self.engine, self.job.schedule
        if not schedule.warm:
            engine.reset()
        order = rotated(list(self.requests), engine.pg_collection.dp.rank())
        waiting = deque(
            sorted(((self.requests[id].arrival, id) for id in order), key=itemgetter(0))
        )
        most = min(schedule.batch_size, schedule.token_budget or schedule.batch_size)
        evicted, step = engine.evicted_request_count, 0
        with limited(engine, schedule), observed(engine, self._launch, self._sample):
            while self._any_rank(bool(waiting or engine.requests)):
                if waiting and not engine.requests:
                    step = max(step, waiting[0][0])
                while waiting and waiting[0][0] <= step and len(engine.requests) < most:
                    self._submit(waiting.popleft()[1])
                if engine.requests:
                    self._step()
                else:
                    engine.controller.dummy_forward()
                step += 1
        self.events.update(preemptions=engine.evicted_request_count - evicted)
        return [self.finished[id] for id in self.requests]

    def _any_rank(self, busy: bool) -> bool:
        """Ranks that exchange tokens for their experts must run the same number of passes."""
        group = self.engine.pg_collection.tp_ep
        if group.size() == 1:
            return busy
        flag = torch.tensor([int(busy)], device=self.device)
        dist.all_reduce(flag)
        return bool(flag)

    def _submit(self, id: int) -> None:
        request = self.requests[id]
        sampling = SamplingParams(num_tokens_to_generate=request.new_tokens, termination_id=-1)
        if self.own_logprobs:
            vocabulary = self.passes.readout.vocabulary
            sampling = returning_logprobs(self.job.sampling, vocabulary, request.new_tokens)
        if request.stops:
            sampling.termination_id = request.sequence[-1]
            sampling.num_tokens_to_generate += PAST_A_STOP
        future = self.engine.add_request(id, list(request.prompt), sampling)
        if future.done() or self.engine.failed_request_ids:
            raise RuntimeError(
                f"Megatron refused a request of {request.positions.stop} tokens. Raise "
                "max_sequence_length, max_tokens or buffer_size_gb in generation.options."
            )

    def _step(self) -> None:
        passes = len(self.passes.recorder.activity.launches)
        finished = self.engine.step_modern()["finished_requests"]
        if not finished and len(self.passes.recorder.activity.launches) == passes:
            raise RuntimeError("Megatron's cache has no room for any of the waiting requests.")
        for request in finished:
            self.finished[request.request_id] = self._completion(request)

    def _completion(self, request: Any) -> Completion:
        drawn = join(self.steps[request.request_id])
        if self.requests[request.request_id].stops:
            self.events["stops"] += 1  # Or it would have kept more tokens than were drawn.
        assert list(request.generated_tokens) == drawn.tokens.tolist(), "it kept other tokens"
        if not self.own_logprobs:
            return drawn
        returned = np.array(request.generated_log_probs, np.float32)
        raw = self.engine.context.config.logprobs_mode == "raw_logprobs"
        both = not self.job.sampling.processes
        return replace(
            drawn,
            logprobs=returned if raw or both else drawn.logprobs,
            processed=returned if not raw or both else drawn.processed,
        )

    def _launch(self, run: Pass) -> AbstractContextManager:
        keys, row = np.full((run.padded_rows, 2), (-1, 0)), 0
        for id, first, rows in run.spans:
            keys[row : row + rows, 0] = self.requests[id].id
            keys[row : row + rows, 1] = range(first, first + rows)
            row += rows
            if first > self.reached[id]:
                self.events["cache_hit_tokens"] += first - self.reached[id]
            elif 0 < first == self.reached[id] < len(self.requests[id].prompt):
                self.events["prefill_chunks"] += 1
            self.reached[id] = first + rows
        self.events["padding_rows"] += run.padded_rows - row
        launch = Launch(
            requests=len(run.spans),
            rows=row,
            decode=any(first > 0 and rows == 1 for _, first, rows in run.spans),
            prefill=any(rows > 1 for *_, rows in run.spans),
            graph=run.graph,
        )
        return self.passes.launch(launch, keys)

    def _sample(self, logits: torch.Tensor, ids: list[int | None]) -> torch.Tensor:
        tokens = torch.zeros(len(ids), dtype=torch.int64, device=logits.device)
        due = {
            row: id
            for row, id in enumerate(ids)
            if id is not None and len(self.steps[id]) < self.requests[id].new_tokens
        }
        if due:
            readout, logits = self.passes.readout, logits[list(due)]
            steps = [(self.requests[id], len(self.steps[id])) for id in due.values()]
            tokens[list(due)] = chosen = readout.choose(logits, steps)
            results = split(readout.read(logits, chosen), [1] * len(due))
            for id, result in zip(due.values(), results, strict=True):
                self.steps[id].append(result)
            self.passes.progress(len(due))
        return tokens
