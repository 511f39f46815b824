"""The probe for attention, whose rows are tied to their sequences' keys."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import AttentionBatch, Kernels
from harnesses.tracing.calls import Call
from harnesses.tracing.hashes import hash_result
from harnesses.tracing.probes import LEAST_TOP, REPEATS, Span, changes, hashes, span, sweep

CHUNK = 8  # Queries of a prefill, where only the number of keys is in question.


def without_spare_pages(call: Call) -> Call:
    """A paged cache may fill the device, so keep only the pages that this call reads."""
    batch, k, v = (call.arguments[name] for name in ("batch", "k", "v"))
    if batch.block_table is None:
        return call
    starts = torch.arange(batch.block_table.shape[1], device=k.device) * k.shape[1]
    table = batch.block_table.where(starts < batch.key_lengths[:, None], 0)
    pages, table = table.unique(return_inverse=True)
    layout = batch.query_offsets.clone(), batch.key_lengths.clone(), batch.max_queries
    return call.having(k=k[pages], v=v[pages], batch=AttentionBatch(*layout, None, table.int()))


def probe_attention(
    call: Call, kernels: Kernels, result: Tensor, row: int, counts: Sequence[int] = ()
) -> dict[str, Any]:
    observed, built_in = hash_result(result, len(result)), hashes(call, Kernels())
    findings: dict[str, Any] = {"deviates": not torch.equal(observed, built_in)}
    if any(not torch.equal(hashes(call, kernels), observed) for _ in range(REPEATS)):
        return findings | {"causes": ["repeat"]}
    query, real = Query(call, row), int(observed[row])
    findings |= {"real": [real], "built_in": int(built_in[row])}
    # Every other way of asking for the row also changes the call's row count, so that goes first.
    if found := _row_counts(query, kernels, real, counts):
        return findings | found
    cause = _cause(query, kernels, real)
    if cause and cause != _cause(query, kernels, real):
        return findings | {"causes": ["repeat"]}
    spans = {}
    if cause == "sequences":
        spans["sequences"] = _sequences(query, kernels)
    elif cause or findings["deviates"]:
        spans["keys"] = _keys(query, kernels)
    spans = {name: found for name, found in spans.items() if found}
    return findings | {"causes": [cause] if cause else [], "spans": spans}


def _cause(query: "Query", kernels: Kernels, real: int) -> str | None:
    def last(queries: int, source: Query = query) -> int:
        return int(hashes(source.ending(query.keys, queries), kernels)[-1])

    if query.among(1, kernels) != real:
        return "sequences"
    if last(1) != (prefilled := last(query.keys)):
        return "decode"
    if prefilled != real or last(min(2, query.keys)) != real:
        return "chunks"
    return "pages" if query.paged and last(1, query.packed()) != real else None


def _row_counts(
    query: "Query", kernels: Kernels, real: int, counts: Sequence[int]
) -> dict[str, Any] | None:
    """The row count is the cause if the bits change at the same count, whatever makes it up."""

    def bits(count: int, each: int = CHUNK) -> int:
        return int(hashes(query.filled(count, each), kernels)[0])

    counts = [len(query.call.first), *counts]
    if bits(counts[0]) != real or all(bits(count) == real for count in (1, counts[-1])):
        return None
    labels = sweep(bits, counts, max(LEAST_TOP, 2 * max(counts)))
    if any(bits(n, each=1) != labels[n] for edge in changes(labels) for n in edge):
        return None
    # One row more is also one sequence more, unless it is of the same sequence.
    pair = query.ending(query.keys, min(2, query.keys))
    if labels[1] != labels[2] and int(hashes(pair, kernels)[-1]) != labels[2]:
        return None
    return {"counts": labels, "observed": real, "other": labels[counts[-1]]}


def _sequences(query: "Query", kernels: Kernels) -> Span | None:
    def bits(copies: int) -> int:
        queries = query.call.first[query.row].repeat(min(2, query.keys), 1, 1)
        return int(hashes(query.alone(queries, query.keys, copies), kernels)[len(queries) - 1])

    count, alone = len(query.batch.key_lengths), query.among(1, kernels)
    found = span(lambda copies: query.among(copies, kernels) != alone, 1, count, 2 * count)
    # An edge that moves with the sequences' lengths is one of rows.
    return (
        found if found and (len(query.rows) == 1 or bits(found[0] - 1) != bits(found[0])) else None
    )


def _keys(query: "Query", kernels: Kernels) -> Span | None:
    real, query = query.length, query.doubled()
    wide = {name: query.call.arguments[name].float() for name in "qkv"}
    precise = Query(query.call.having(**wide), query.row)

    def varies(source: Query, others: list[Kernels], queries: int, keys: int) -> bool:
        decode, prefill = source.ending(keys, 1), source.ending(keys, min(queries, keys))
        results = [(decode, kernels), (prefill, kernels), *((decode, k) for k in others)]
        return len({int(hashes(*each)[-1]) for each in results}) > 1

    for source, others in (precise, [Kernels()]), (query, [Kernels()]), (precise, []):
        # Over a handful of keys, two orders of summation often coincide.
        holds = partial(varies, source, others)
        if found := span(partial(holds, CHUNK), CHUNK, real, query.length):
            # An edge that moves with the number of queries is one of where the chunk starts.
            fewer = partial(holds, CHUNK // 2)
            return found if fewer(found[0]) and not fewer(found[0] - 1) else None
    return None


class Query:
    """One row of a call, and calls that ask for the same result in other ways."""

    def __init__(self, call: Call, row: int) -> None:
        self.call, self.row, self.batch = call, row, call.arguments["batch"]
        offsets = self.batch.query_offsets.tolist()
        self.sequence = next(n for n, stop in enumerate(offsets[1:]) if row < stop)
        self.start, stop = offsets[self.sequence : self.sequence + 2]
        self.rows = call.first[self.start : stop]
        self.length = int(self.batch.key_lengths[self.sequence])
        self.keys = self.length - (stop - row - 1)  # Those that this row sees.
        self.paged = self.batch.block_table is not None

    def alone(self, q: Tensor, keys: int, copies: int = 1) -> Call:
        """Copies of this sequence, with these queries at the end of its first `keys` keys."""
        own = torch.full((copies,), self.sequence, device=q.device)
        offsets = torch.arange(copies + 1, dtype=torch.int32, device=q.device) * len(q)
        where = (
            (None, self.batch.block_table[own]) if self.paged else (self.batch.key_offsets[own],)
        )
        batch = AttentionBatch(offsets, torch.full_like(offsets[1:], keys), len(q), *where)
        return self.call.having(q=q.repeat(copies, 1, 1), batch=batch)

    def among(self, copies: int, kernels: Kernels) -> int:
        call = self.alone(self.rows, self.length, copies)
        return int(hashes(call, kernels)[self.row - self.start])

    def filled(self, rows: int, each: int) -> Call:
        """The row as a decode step, before prefills of `each` rows that make up the number."""
        whole, rest = divmod(rows - 1, each := min(each, self.length))
        sizes = [each] * whole + [rest] * (rest > 0)
        call = self.alone(self.rows[:1], self.keys, 1 + len(sizes))
        batch = call.arguments["batch"]
        batch = replace(
            batch,
            query_offsets=batch.query_offsets.new_tensor([0, *accumulate([1, *sizes])]),
            key_lengths=batch.key_lengths.new_tensor([self.keys, *sizes]),
            max_queries=max([1, *sizes]),
        )
        return call.having(q=self.call.first[self.row].repeat(rows, 1, 1), batch=batch)

    def doubled(self) -> "Query":
        """A decode step over the sequence's keys twice, to try lengths beyond its own."""
        call = self.ending(self.length, 1)
        batch, k, v = (call.arguments[name] for name in ("batch", "k", "v"))
        length = self.length
        if not self.paged:
            first = int(batch.key_offsets[0])
            k, v = (it[first : first + length].repeat(2, 1, 1) for it in (k, v))
            batch, length = replace(batch, key_offsets=batch.key_offsets * 0), 2 * length
        elif pages := length // k.shape[1]:  # The rest of a last page may hold anything.
            batch = replace(batch, block_table=batch.block_table[:, :pages].repeat(1, 2))
            length = 2 * pages * k.shape[1]
        batch = replace(batch, key_lengths=batch.key_lengths.new_tensor([length]))
        return Query(call.having(k=k, v=v, batch=batch), 0)

    def ending(self, keys: int, queries: int) -> Call:
        return self.alone(self.call.first[self.row].repeat(queries, 1, 1), keys)

    def packed(self) -> "Query":
        call, pages = self.ending(self.keys, 1), self.batch.block_table[self.sequence]
        k, v = (call.arguments[name][pages].flatten(0, 1) for name in "kv")
        own = call.arguments["batch"]
        batch = AttentionBatch(own.query_offsets, own.key_lengths, 1, own.query_offsets[:1])
        return Query(call.having(k=k, v=v, batch=batch), 0)
