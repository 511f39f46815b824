"""Ask an operator that reads earlier tokens for the same rows, under other schedules."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, pairwise
from typing import Any

import torch
from torch import Tensor

from harnesses.kernel_checks.rows import Trial, same, strided
from harnesses.kernels import AttentionBatch, Kernels, StateBatch
from harnesses.tracing.calls import Call

LENGTHS = (150, 400, 700, 1200, 2200, 4200)  # Of all of a call's sequences together.
CHUNKS = (1, 2, 7, 1, 1, 64, 3, 33, 100, 257)
PAGE = 16
Span = tuple[int, int, int]  # The row at which a sequence starts, and a range of its rows.


def attention_trials(call: Call, kernels: Kernels, whole: Tensor, paged: bool) -> Iterator[Trial]:
    bounds = list(pairwise(call.arguments["batch"].query_offsets.tolist()))
    pages = _Pages(call, bounds) if paged else None

    def agrees(spans: Sequence[Span], pages: _Pages | None = None) -> bool:
        index = _rows(call, spans)
        counts = [stop - start for _, start, stop in spans]
        lengths = _int32(call, [stop - first for first, _, stop in spans])
        layout = _int32(call, [0, *accumulate(counts)]), lengths, max(counts)
        firsts = [first for first, _, _ in spans]
        if pages is None:
            keys = {"batch": AttentionBatch(*layout, key_offsets=_int32(call, firsts))}
        else:
            table = torch.stack([pages.tables[first] for first in firsts])
            keys = pages.arguments | {"batch": AttentionBatch(*layout, block_table=table)}
        return same(call.having(q=call.first[index], **keys).run(kernels), whole, index)

    yield Trial("strides", same(strided(call).run(kernels), whole))
    yield Trial("neighbours", all(agrees([(start, start, stop)]) for start, stop in bounds))
    # Every position is decoded once, in batches that grow from 1. The longest come first.
    steps = [(start, row, row + 1) for start, stop in bounds for row in range(start, stop)]
    steps.sort(key=lambda span: span[0] - span[1])
    batches: list[list[Span]] = []
    while steps:
        batches.append(steps[: len(batches) + 1])
        del steps[: len(batches)]
        yield Trial("decode", agrees(batches[-1]), len(batches[-1]))
    for spans in _chunks(bounds):
        yield Trial("chunks", agrees(spans))
    if pages:
        yield Trial(
            "pages", all(agrees(spans, pages) for spans in [*batches[::4], *_chunks(bounds)])
        )


def state_trials(call: Call, kernels: Kernels, whole: Tensor) -> Iterator[Trial]:
    assert call.record.state
    bounds = list(pairwise(call.arguments["batch"].offsets.tolist()))
    slots = {start: len(bounds) - 1 - number for number, (start, _) in enumerate(bounds)}

    def agrees(spans: Sequence[Span], **state: Tensor) -> bool:
        index = _rows(call, spans)
        offsets = _int32(call, [0, *accumulate(stop - start for _, start, stop in spans)])
        own = _int32(call, [slots[first] for first, _, _ in spans]) if state else None
        result = call.select(index).having(batch=StateBatch(offsets, own), **state).run(kernels)
        return same(result, whole, index)

    yield Trial("strides", same(strided(call).run(kernels), whole))
    yield Trial("neighbours", all(agrees([(start, start, stop)]) for start, stop in bounds))
    for check, sizes in ("decode", [5, *[1] * 140, len(whole)]), ("chunks", CHUNKS):
        state = call.record.state(len(bounds), **call.arguments)
        yield Trial(check, all(agrees(spans, state=state) for spans in _chunks(bounds, sizes)))


def _chunks(bounds: list[tuple[int, int]], sizes: Sequence[int] = CHUNKS) -> Iterator[list[Span]]:
    """Passes in which each unfinished sequence takes a chunk, of another size than the others."""
    cuts = []
    for number, (start, stop) in enumerate(bounds):
        own, rows = cycle([*sizes[number:], *sizes[:number]]), [start]
        while rows[-1] < stop:
            rows.append(min(stop, rows[-1] + next(own)))
        cuts.append([(start, *cut) for cut in pairwise(rows)])
    for step in range(max(map(len, cuts))):
        yield [spans[step] for spans in cuts if step < len(spans)]


class _Pages:
    """The call's keys and values in a cache whose pages run backwards, with NaN in the gaps."""

    def __init__(self, call: Call, bounds: list[tuple[int, int]]) -> None:
        each, device = -(-len(call.first) // PAGE), call.first.device
        tables = torch.arange(len(bounds) * each, device=device).flip(0).view(-1, each)
        self.tables = {start: row.int() for (start, _), row in zip(bounds, tables, strict=True)}
        self.arguments: dict[str, Any] = {}
        for name in "kv":
            rows = call.arguments[name]
            self.arguments[name] = rows.new_full((tables.numel(), PAGE, *rows.shape[1:]), torch.nan)
            for (start, stop), table in zip(bounds, tables, strict=True):
                at = torch.arange(stop - start, device=device)
                self.arguments[name][table[at // PAGE], at % PAGE] = rows[start:stop]


def _rows(call: Call, spans: Sequence[Span]) -> Tensor:
    rows = [row for _, start, stop in spans for row in range(start, stop)]
    return torch.tensor(rows, device=call.first.device)


def _int32(call: Call, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=call.first.device)
