"""The probe for attention, whose rows are tied to their sequences' keys."""

from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import AttentionBatch, Kernels
from harnesses.tracing.calls import Call
from harnesses.tracing.hashes import hash_result
from harnesses.tracing.probes import REPEATS, hashes, least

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


def probe_attention(call: Call, kernels: Kernels, result: Tensor, row: int) -> dict[str, Any]:
    observed = hash_result(result, len(result))
    findings: dict[str, Any] = {"deviates": not torch.equal(observed, hashes(call, Kernels()))}
    if any(not torch.equal(hashes(call, kernels), observed) for _ in range(REPEATS)):
        return findings | {"causes": ["repeat"]}
    query = Query(call, row)
    real, before = int(observed[row]), row - query.start

    def among(copies: int) -> int:
        return int(hashes(query.alone(query.rows, query.length, copies), kernels)[before])

    def last(queries: int, source: Query = query) -> int:
        return int(hashes(source.ending(query.keys, queries), kernels)[-1])

    alone, decoded = among(1), last(1)
    causes, bounds = [], {}
    if alone != real:
        causes.append("sequences")
        count = len(call.arguments["batch"].key_lengths)
        bounds["sequences"] = least(lambda copies: among(copies) != alone, 1, count)
    elif decoded != (prefilled := last(query.keys)):
        causes.append("decode")
    elif prefilled != real or last(min(2, query.keys)) != real:
        causes.append("chunks")
    elif query.paged and last(1, query.packed()) != real:
        causes.append("pages")
    if causes != ["sequences"] and (causes or findings["deviates"]):
        bounds["keys"] = _least_keys(query, kernels)
    return findings | {"causes": causes, "least": {k: v for k, v in bounds.items() if v}}


def _least_keys(query: "Query", kernels: Kernels) -> int | None:
    precise = Query(
        query.call.having(**{n: query.call.arguments[n].float() for n in "qkv"}), query.row
    )
    for source, others in (precise, [Kernels()]), (query, [Kernels()]), (precise, []):

        def varies(keys: int, source: Query = source, others: list[Kernels] = others) -> bool:
            decode, prefill = source.ending(keys, 1), source.ending(keys, min(CHUNK, keys))
            results = [(decode, kernels), (prefill, kernels), *((decode, k) for k in others)]
            return len({int(hashes(*each)[-1]) for each in results}) > 1

        # Over a handful of keys, two orders of summation often coincide.
        if found := least(varies, CHUNK, query.length):
            return found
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

    def ending(self, keys: int, queries: int) -> Call:
        return self.alone(self.call.first[self.row].repeat(queries, 1, 1), keys)

    def packed(self) -> "Query":
        call, pages = self.ending(self.keys, 1), self.batch.block_table[self.sequence]
        k, v = (call.arguments[name][pages].flatten(0, 1) for name in "kv")
        offsets, lengths = (
            call.arguments["batch"].query_offsets,
            call.arguments["batch"].key_lengths,
        )
        return Query(
            call.having(k=k, v=v, batch=AttentionBatch(offsets, lengths, 1, offsets[:1])), 0
        )
