"""Generation: prefill, then a token at a time from Transformers' cache, as the schedule asks."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from certify.protocol import Completion, Job, Progress, Request
from harnesses.common.readout import Readout
from harnesses.transformers.batches import padded
from harnesses.transformers.caches import BatchCache, Keys, PrefixCache
from harnesses.transformers.passes import Forward


@dataclass(eq=False)
class Stream:
    request: Request
    tokens: list[int]  # The prompt, and the new tokens so far.
    cached: int = 0
    results: list[tuple] = field(default_factory=list)  # One of each of `Completion`'s fields.

    @property
    def done(self) -> bool:
        return len(self.results) == self.request.new_tokens


class Decoder:
    """Runs one job. As in Transformers' `generate`, a batch drains before the next one starts.

    Only late arrivals and preempted requests join a running batch. `prefixes` is None where the
    model's cache cannot be cut.
    """

    batch: BatchCache  # Its rows are those of `running`.

    def __init__(
        self, forward: Forward, job: Job, readout: Readout, prefixes: PrefixCache | None
    ) -> None:
        self.forward, self.readout, self.prefixes = forward, readout, prefixes
        self.schedule = job.schedule
        self.streams = [Stream(request, list(request.prompt)) for request in job.requests]
        self.waiting = deque(sorted(self.streams, key=lambda stream: stream.request.arrival))
        self.running: list[Stream] = []

    @torch.no_grad()
    def run(self, progress: Progress) -> list[Completion]:
        if self.prefixes and not self.schedule.warm:
            self.prefixes.clear()
        for step in itertools.count():
            if not self.waiting and not self.running:
                break
            self._preempt()
            self._admit(step)
            if self.running:
                progress(self._step())
                self._retire()
        columns = (zip(*stream.results, strict=True) for stream in self.streams)
        return [Completion(*map(np.array, column)) for column in columns]

    def _fit(self, streams: Sequence[Stream]) -> bool:
        """A request that is alone always fits."""
        schedule = self.schedule
        if len(streams) > min(schedule.batch_size, schedule.token_budget or len(streams)):
            return False
        if schedule.cache_tokens is None or len(streams) <= 1:
            return True
        return sum(len(stream.tokens) for stream in streams) <= schedule.cache_tokens

    def _preempt(self) -> None:
        """The newest request gives up its keys, and will compute them again."""
        while not self._fit(self.running):
            self.waiting.appendleft(self.running[-1])
            self._keep(range(len(self.running) - 1))

    def _admit(self, step: int) -> None:
        joining: list[Stream] = []
        while self.waiting:
            stream = self.waiting[0]
            may_join = not self.running or stream.request.arrival or stream.cached
            if stream.request.arrival > step or not may_join:
                break
            if not self._fit([*self.running, *joining, stream]):
                break
            joining.append(self.waiting.popleft())
        if joining:
            rows = [self.batch.row(index) for index in range(len(self.running))]
            self.batch = BatchCache(self.forward.network, [*rows, *map(self._start, joining)])
            self.running += joining

    def _start(self, stream: Stream) -> Keys:
        """The last token is never taken from the prefix cache: its logits are needed."""
        keys = (
            self.prefixes.find(stream.tokens[:-1]) if self.prefixes and self.schedule.warm else []
        )
        stream.cached = len(keys[0]) if keys else 0
        return keys

    def _step(self) -> int:
        """Run one forward pass, and return the number of new tokens."""
        running, batch, budget = self.running, self.batch, self.schedule.token_budget
        width = budget and budget // len(running)  # Padding rows count against the budget too.
        chunks = [stream.tokens[stream.cached :][:width] for stream in running]
        inputs = padded(chunks, "left", batch.mask.device)
        inputs["position_ids"] += batch.mask.sum(1, keepdim=True)
        batch.mask = inputs["attention_mask"] = torch.cat([batch.mask, inputs["attention_mask"]], 1)
        requests = [stream.request for stream in running]
        logits = self.forward(requests, inputs, batch.cache, logits_to_keep=1)[:, -1]
        for stream, chunk in zip(running, chunks, strict=True):
            stream.cached += len(chunk)
        ready = [row for row, stream in enumerate(running) if stream.cached == len(stream.tokens)]
        if ready:
            whole = len(ready) == len(running)  # Then no copy of the logits is needed.
            self._sample([running[row] for row in ready], logits if whole else logits[ready])
        return len(ready)

    def _sample(self, streams: Sequence[Stream], logits: torch.Tensor) -> None:
        tokens = self.readout.choose(logits, [(it.request, len(it.results)) for it in streams])
        results = zip(*vars(self.readout.read(logits, tokens)).values(), strict=True)
        for stream, token, result in zip(streams, tokens.tolist(), results, strict=True):
            stream.tokens.append(token)
            stream.results.append(result)

    def _retire(self) -> None:
        for row, stream in enumerate(self.running):
            if stream.done and self.prefixes:
                self.prefixes.store(stream.tokens[: stream.cached], self.batch.row(row))
        self._keep([row for row, stream in enumerate(self.running) if not stream.done])

    def _keep(self, rows: Sequence[int]) -> None:
        if 0 < len(rows) < len(self.running):
            self.batch.keep(rows)
        self.running = [self.running[row] for row in rows]
