"""Scoring: the training forward pass, with each batch as a microbatch of Megatron's schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func

from certify.protocol import Completion, Launch, Request
from harnesses.common.context import zigzag
from harnesses.common.distributed import rotated
from harnesses.common.readout import split
from harnesses.common.recorder import RowKeys
from harnesses.megatron.passes import Passes

# From a batch's requests and the processed logprobs of their tokens, to its share of the loss.
Loss = Callable[[Sequence[Request], torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Microbatch:
    """Requests laid out as [batch, length]: a row for each, or all in one row."""

    requests: Sequence[Request]
    starts: list[tuple[int, int]]  # Each request's row and first column.
    tokens: np.ndarray
    keys: RowKeys  # [batch, length, 2]
    rows: int  # Before alignment.
    offsets: tuple[int, ...]  # Of the sequences of a row. Alignment may add one to a packed row.
    packed: bool

    @classmethod
    def of(
        cls, requests: Sequence[Request], packed: bool, alignment: int, cp: int = 1
    ) -> "Microbatch":
        chunks = 2 * cp if cp > 1 else 1
        lengths = [len(request.sequence) for request in requests]
        if packed:
            *offsets, length = accumulate((it + -it % chunks for it in lengths), initial=0)
            starts, rows = [(0, column) for column in offsets], sum(lengths)
            offsets.append(length)
        else:
            starts, offsets = [(row, 0) for row in range(len(requests))], [0]
            length, rows = max(lengths), len(requests) * max(lengths)
        length += -length % (alignment * chunks)
        tokens = np.zeros((1 if packed else len(requests), length), np.int64)
        keys = np.full((*tokens.shape, 2), (-1, 0))
        for request, size, (row, first) in zip(requests, lengths, starts, strict=True):
            place = np.s_[row, first : first + size]
            tokens[place] = request.sequence
            keys[place][:, 0], keys[place][:, 1] = request.id, range(size)
        return cls(requests, starts, tokens, keys, rows, tuple(sorted({*offsets, length})), packed)

    def columns(self, cp: Any) -> np.ndarray:
        """Those that this context-parallel rank holds."""
        every = torch.arange(self.tokens.shape[1])
        own = zigzag(cp, self.offsets, every.device).own(every) if cp.size() > 1 else every
        return own.numpy()

    def packing(self, device: torch.device) -> Any:
        if not self.packed:
            return None
        offsets = torch.tensor(self.offsets, dtype=torch.int32, device=device)
        longest = int(np.diff(self.offsets).max())
        return PackedSeqParams("thd", offsets, offsets, max_seqlen_q=longest, max_seqlen_kv=longest)


def run_schedule(model: Any, forward: Any, batches: list[Microbatch], forward_only: bool) -> None:
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=None,  # Pipeline stages tell each other their shapes.
        micro_batch_size=len(batches[0].requests),
        forward_only=forward_only,
    )


class Scoring:
    def __init__(self, network: Any, passes: Passes, alignment: int, device: torch.device) -> None:
        self.network, self.passes, self.alignment, self.device = network, passes, alignment, device
        self.job = passes.recorder.job
        self.packed = self.job.schedule.padding == "packed"
        self.cp = network.pg_collection.cp
        self.results: dict[int, Completion] = {}

    def run(self, model: Any, loss: Loss | None = None) -> list[Completion | None]:
        """`model` is the network or a wrapper of it. With `loss`, the backward passes run too."""
        requests = rotated(self.job.requests, self.network.pg_collection.dp.rank())
        size = self.job.schedule.batch_size
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        laid_out = [
            Microbatch.of(it, self.packed, self.alignment, self.cp.size()) for it in batches
        ]
        run_schedule(model, partial(self._forward, loss), laid_out, forward_only=loss is None)
        return [self.results.get(request.id) for request in self.job.requests]

    def _forward(self, loss: Loss | None, batches: Iterator[Microbatch], model: Any) -> Any:
        batch, events = next(batches), self.passes.recorder.activity.events
        events["padding_rows"] += int((batch.keys[..., 0] < 0).sum())
        if self.packed and len(batch.requests) > 1:
            events["packed_sequences"] += len(batch.requests)
        launch = Launch(
            requests=len(batch.requests),
            rows=batch.rows,
            training=self.network.training,
            gradients=torch.is_grad_enabled(),
            prefill=True,
        )
        own = batch.columns(self.cp)
        tokens, keys, packing = batch.tokens[:, own], batch.keys[:, own], batch.packing(self.device)
        inputs = (torch.tensor(it, device=self.device) for it in (tokens, keys[..., 1]))
        # Megatron's hidden states are [length, batch, hidden].
        with self.passes.launch(launch, keys.swapaxes(0, 1).reshape(-1, 2)):
            output = model(*inputs, None, packed_seq_params=packing, runtime_gather_output=True)
        self.passes.progress(sum(request.new_tokens for request in batch.requests))
        return output, partial(self._read, loss, batch)

    def _read(self, loss: Loss | None, batch: Microbatch, logits: torch.Tensor) -> Any:
        places = [
            (row, first + position)
            for request, (row, first) in zip(batch.requests, batch.starts, strict=True)
            for position in request.positions
        ]
        rows, columns = np.array(places).T
        tokens = torch.tensor(batch.tokens[rows, columns], device=self.device)
        own, readout = batch.columns(self.cp), self.passes.readout
        held = np.isin(columns - 1, own)
        logits = logits[rows[held], own.searchsorted(columns[held] - 1)]
        if self.cp.size() == 1:
            whole, logprobs = readout.read_for_loss(logits, tokens)
        else:
            mask = torch.tensor(held, device=self.device)
            whole, logprobs = readout.read_across(self.cp, logits, tokens, mask)
        parts = split(whole, [request.new_tokens for request in batch.requests])
        self.results |= {it.id: part for it, part in zip(batch.requests, parts, strict=True)}
        return loss(batch.requests, logprobs) if loss else logprobs.new_zeros(()), {}
