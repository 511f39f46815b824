"""Take SGLang's scheduler through one job, and note what it does."""

from array import array
from collections import deque
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.io_struct import BatchTokenIDOutput, TokenizedGenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams

from certify.protocol import Completion, Launch, Progress
from harnesses.common.readout import PAST_A_STOP, Readout, row_digests
from harnesses.common.recorder import Recorder
from harnesses.sglang.logprobs import returns_raw
from harnesses.sglang.scheduler import Engine, Pass

# Turns in a row that run no pass, after which the scheduler has evidently given up.
IDLE_TURNS = 64


class Stepper:
    """Tokens and logprobs are read from the scheduler's outputs, as its tokenizer manager does.

    SGLang returns one kind of logprob. `readout` computes any other from the same logits.
    """

    def __init__(
        self, engine: Engine, recorder: Recorder, readout: Readout, progress: Progress
    ) -> None:
        self.engine, self.recorder, self.readout = engine, recorder, readout
        self.job, self.progress = recorder.job, progress
        requests = self.job.requests
        self.waiting = deque(sorted(range(len(requests)), key=lambda it: requests[it].arrival))
        self.turn = self.idle = 0
        self.started: set[str] = set()
        self.unfinished: str | None = None
        self.sampled: list[tuple[int, int, int]] = []  # Of this pass: logits row, request, step.
        self.seen = [_blank(request.new_tokens) for request in requests]
        self.returned: list[list[tuple[int, float]]] = [[] for _ in requests]
        self.squeezed = False
        self.stack = ExitStack()

    def run(self, answers: bool) -> list[Completion | None]:
        """Only a rank that `answers` has outputs."""
        schedule = self.job.schedule
        if not schedule.warm:
            self.engine.drop_prefix_cache()
        limits = schedule.batch_size, schedule.token_budget, schedule.graphs
        with self.engine.limited(*limits), self.stack:
            self.engine.serve(self._poll, self._receive)
        return [self._completion(index) if answers else None for index in range(len(self.seen))]

    def _poll(self) -> list[Any] | None:
        requests, waiting = self.job.requests, self.waiting
        if self.engine.is_idle():
            if not waiting:
                return None
            self.turn = max(self.turn, requests[waiting[0]].arrival)
        if self.idle > IDLE_TURNS:
            raise RuntimeError("SGLang's scheduler holds requests that it never runs")
        # SGLang admits no more than it expects to fit, so the pool shrinks once all have started.
        room = self.job.schedule.cache_tokens
        if room and len(self.started) == len(requests) and not self.squeezed:
            self.squeezed = True
            self.stack.enter_context(self.engine.at_most_tokens(room))
        arrived = []
        while waiting and requests[waiting[0]].arrival <= self.turn:
            arrived.append(self._request(waiting.popleft()))
        self.turn, self.idle = self.turn + 1, self.idle + 1
        return arrived

    def _request(self, index: int) -> Any:
        request, sampling, schedule = self.job.requests[index], self.job.sampling, self.job.schedule
        new = 1 if schedule.prompt_logprobs else request.new_tokens + PAST_A_STOP * request.stops
        params = SamplingParams(
            max_new_tokens=new,
            temperature=sampling.temperature,
            top_k=sampling.top_k or -1,
            top_p=sampling.top_p,
            ignore_eos=not request.stops,
            stop_token_ids=[request.sequence[-1]] if request.stops else None,
        )
        params.normalize(None)
        return TokenizedGenerateReqInput(
            rid=str(index),
            input_ids=array("q", request.sequence if schedule.prompt_logprobs else request.prompt),
            sampling_params=params,
            return_logprob=True,
            logprob_start_len=0 if schedule.prompt_logprobs else -1,
            top_logprobs_num=0,
            stream=False,
            cache_salt=str(request.id) if schedule.whole_prompts else None,
            **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids")),
            token_ids_logprob=None,
        )

    def before_pass(self, upcoming: Pass) -> None:
        events, requests = self.recorder.activity.events, self.job.requests
        indices, ends = [int(name) for name in upcoming.names], upcoming.ends
        if not upcoming.decode:
            running = len(self.engine.scheduler.running_batch.reqs)
            for name, start in zip(upcoming.names, upcoming.starts.tolist(), strict=True):
                if name == self.unfinished:
                    events["prefill_chunks"] += 1
                elif name in self.started:
                    events["preemptions"] += 1
                else:
                    events.update(cache_hit_tokens=start, late_arrivals=int(running > 0))
            self.started.update(upcoming.names)
            self.unfinished = upcoming.unfinished
        counts = ends - upcoming.starts
        rows = int(counts.sum())
        ids = np.repeat([requests[index].id for index in indices], counts)
        keys = np.column_stack([ids, np.arange(rows) + np.repeat(ends - counts.cumsum(), counts)])
        # Every request gets a row of logits, but SGLang discards that of an unfinished prefill.
        self.sampled = [
            (row, index, int(ends[row]) - len(requests[index].prompt))
            for row, index in enumerate(indices)
            if int(ends[row]) in requests[index].positions
            and upcoming.names[row] != upcoming.unfinished
        ]
        prefill = not upcoming.decode and rows > len(indices)
        launch = Launch(len(indices), rows, upcoming.decode, prefill=prefill, graph=upcoming.graph)
        self.recorder.launch(launch, keys)
        self.idle = 0
        self.progress(len(self.sampled))

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        tokens = torch.zeros(len(logits), dtype=torch.int64, device=logits.device)
        if not self.sampled:
            return tokens
        rows = torch.tensor([row for row, _, _ in self.sampled], device=logits.device)
        steps = [(self.job.requests[index], step) for _, index, step in self.sampled]
        tokens[rows] = self.readout.choose(chosen := logits[rows], steps)
        for name, column in vars(self.readout.read(chosen, tokens[rows])).items():
            for (_, index, step), value in zip(self.sampled, column, strict=True):
                getattr(self.seen[index], name)[step] = value
        return tokens

    def see_prompt_logits(self, rows: slice, logits: torch.Tensor) -> None:
        """With logprobs from each prompt's start, every row of the pass goes through the head."""
        if not self.job.schedule.prompt_logprobs:  # SGLang also scores a preempted response again.
            return
        digests = row_digests(logits[:, : self.readout.vocabulary]).tolist()
        places = {request.id: index for index, request in enumerate(self.job.requests)}
        for (id, position), digest in zip(self.recorder.keys[rows].tolist(), digests, strict=True):
            if position + 1 in (positions := self.job.requests[places[id]].positions):
                self.seen[places[id]].digests[position + 1 - positions.start] = digest

    def _receive(self, output: Any) -> None:
        if not isinstance(output, BatchTokenIDOutput):
            raise RuntimeError(f"SGLang did not take a request: {output}")
        kind = "input" if self.job.schedule.prompt_logprobs else "output"
        ids, values = (getattr(output, f"{kind}_token_logprobs_{it}") for it in ("idx", "val"))
        for row, (name, end) in enumerate(zip(output.rids, output.finished_reasons, strict=True)):
            if end and end["type"] == "abort":
                raise RuntimeError(f"SGLang aborted a request: {end['message']}")
            self.recorder.activity.events["stops"] += bool(end) and end["type"] == "stop"
            self.returned[int(name)] += zip(ids[row], values[row], strict=True)

    def _completion(self, index: int) -> Completion:
        request = self.job.requests[index]
        seen, returned, sampling = self.seen[index], self.returned[index], self.job.sampling
        prompted = self.job.schedule.prompt_logprobs
        if prompted:  # SGLang's own ids have 0 for the vocabulary's last.
            start = len(request.prompt)
            seen.tokens[:], returned = request.sequence[start:], returned[start:]
        elif [token for token, _ in returned] != seen.tokens.tolist():
            raise RuntimeError(
                f"SGLang returned other tokens than were drawn for request {request.id}"
            )
        logprobs = [logprob for _, logprob in returned]
        raw = prompted or returns_raw() or sampling.temperature == 1
        if raw:
            seen.logprobs[:] = logprobs
        if not (sampling.processes if raw else sampling.top_k or sampling.top_p < 1):
            seen.processed[:] = logprobs
        return seen


def _blank(count: int) -> Completion:
    logprobs = (np.full(count, np.nan, np.float32) for _ in range(2))
    return Completion(np.full(count, -1), next(logprobs), next(logprobs), np.zeros(count, np.int64))
