from itertools import accumulate

import pytest
import torch

from harnesses.kernels import AttentionBatch, attention
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.checks import int32

LENGTHS = [1, 300, 33, 70]
STARTS = [0, *accumulate(LENGTHS)]
SCALE = 0.17


@pytest.fixture(params=[(6, 2, 24), (2, 2, 128)], ids=["grouped", "wide"])
def qkv(request, randn):
    heads, kv_heads, width = request.param
    return tuple(randn(STARTS[-1], count, width) for count in (heads, kv_heads, kv_heads))


def packed(queries, keys, key_offsets, device):
    offsets = int32([0, *accumulate(queries)], device)
    return AttentionBatch(offsets, int32(keys, device), max(queries), int32(key_offsets, device))


def prefill(q, k, v):
    return attention(q, k, v, packed(LENGTHS, LENGTHS, STARTS, q.device), SCALE)


def formula(q, k, v):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    sequence = torch.repeat_interleave(torch.tensor(LENGTHS)).to(q.device)
    visible = (sequence[:, None] == sequence).tril()
    scores = (torch.einsum("qhd,khd->hqk", q, k) * SCALE).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def paginate(k, v, lengths, page_size):
    """Scatters the first `lengths` keys over a head-major cache that is otherwise NaN."""
    most = -(-max(LENGTHS) // page_size)
    pages = len(LENGTHS) * most
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(3)).view(-1, most)
    cache = k.new_full((pages, 2, k.shape[1], page_size, k.shape[2]), torch.nan).transpose(2, 3)
    for row, start, length in zip(table, STARTS, lengths, strict=False):
        position = torch.arange(length)
        for half, source in enumerate((k, v)):
            cache[row[position // page_size], half, position % page_size] = source[start + position]
        row[-(-length // page_size) :] = -1
    return cache[:, 0], cache[:, 1], table.to(k.device, torch.int32)


def steps(chunk):
    """Each step's query rows, query counts and key counts, when all sequences advance together."""
    for done in range(0, max(LENGTHS), chunk):
        keys = [min(length, done + chunk) for length in LENGTHS]
        rows = [range(start + done, start + end) for start, end in zip(STARTS, keys, strict=False)]
        yield [row for span in rows for row in span], [len(span) for span in rows], keys


def test_matches_float64(qkv):
    checks.assert_matches_float64(prefill, formula, *qkv, roundings=2)


@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_decode_and_chunks_equal_prefill(qkv, chunk):
    q, k, v = qkv
    result = torch.full_like(q, torch.nan)
    for rows, queries, keys in steps(chunk):
        result[rows] = attention(q[rows], k, v, packed(queries, keys, STARTS[:-1], q.device), SCALE)
    checks.assert_same_bits(result, prefill(q, k, v))


@pytest.mark.parametrize(("page_size", "chunk"), [(16, 1), (5, 45), (256, 300)])
def test_a_paged_cache_full_of_nan_equals_prefill(qkv, page_size, chunk):
    q, k, v = qkv
    expected = prefill(q, k, v)
    for rows, queries, keys in list(steps(chunk))[:: 32 if chunk == 1 else 1]:
        *cache, table = paginate(k, v, keys, page_size)
        offsets = int32([0, *accumulate(queries)], q.device)
        batch = AttentionBatch(offsets, int32(keys, q.device), chunk, block_table=table)
        checks.assert_same_bits(attention(q[rows], *cache, batch, SCALE), expected[rows])


def test_a_sequence_alone_between_nan_equals_the_batch(qkv):
    q, k, v = qkv
    expected = prefill(q, k, v)
    for start, length in zip(STARTS, LENGTHS, strict=False):
        own = slice(start, start + length)
        lone_k, lone_v = torch.full_like(k, torch.nan), torch.full_like(v, torch.nan)
        lone_k[own], lone_v[own] = k[own], v[own]
        batch = packed([length], [length], [start], q.device)
        checks.assert_same_bits(attention(q[own], lone_k, lone_v, batch, SCALE), expected[own])


def test_a_shard_of_heads_keeps_its_bits(qkv):
    shards = [tensor.chunk(2, 1)[1] for tensor in qkv]
    checks.assert_same_bits(prefill(*shards), prefill(*qkv).chunk(2, 1)[1])


def test_layout_is_ignored(qkv):
    checks.assert_layout_ignored(prefill, *qkv)


def test_rows_without_a_sequence_or_keys_are_zeros(qkv):
    q, k, v = qkv
    q = q[:9].requires_grad_()
    result = attention(q, k, v, packed([2, 0, 3], [0, 5, 8], [0, 0, 5], q.device), SCALE)
    result.sum().backward()
    for tensor in (result, q.grad):
        assert checks.bits(tensor).flatten(1).any(1).tolist() == [0, 0, 1, 1, 1, 0, 0, 0, 0]


def test_an_empty_batch_gives_no_rows(qkv):
    q, k, v = qkv
    none = int32([], q.device)
    batch = AttentionBatch(int32([0], q.device), none, 0, none)
    assert attention(q[:0], k, v, batch, SCALE).shape == q[:0].shape


@pytest.mark.parametrize(
    "batch",
    [
        packed([5], [4], [0], "cpu"),
        packed([4], [4], [1], "cpu"),
        AttentionBatch(int32([0, 4]), int32([4]), 3, int32([0])),
        AttentionBatch(int32([0, 4]), int32([4]), 4, block_table=int32([[0]])),
        AttentionBatch(int32([0, 4]), int32([4]), 4, block_table=int32([[0, 2]])),
    ],
)
def test_a_sequence_out_of_bounds_is_refused(batch):
    q = torch.ones(4, 1, 8)
    k = q if batch.block_table is None else q.view(2, 2, 1, 8)
    with pytest.raises(ValueError, match="a sequence lies outside"):
        attention(q, k, k, batch, SCALE)


def test_a_paged_cache_is_neither_copied_nor_differentiated():
    q, cache = torch.ones(1, 1, 4, requires_grad=True), torch.ones(1, 2, 1, 8)
    batch = AttentionBatch(int32([0, 1]), int32([1]), 1, block_table=int32([[0]]))
    with pytest.raises(ValueError, match="last stride must be 1"):
        attention(q, cache[..., ::2], cache[..., ::2], batch, SCALE)
    with pytest.raises(ValueError, match="no backward pass"):
        attention(q, cache[..., :4], cache[..., :4], batch, SCALE).sum().backward()


def test_a_malformed_batch_is_named():
    with pytest.raises(ValueError, match="exactly one of"):
        AttentionBatch(int32([0, 1]), int32([1]), 1)
    with pytest.raises(ValueError, match=r"query_offsets is torch\.int64"):
        AttentionBatch(torch.tensor([0, 1]), int32([1]), 1, int32([0]))
