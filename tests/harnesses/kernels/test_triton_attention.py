"""Triton attention: right against float64, and the same bits however keys are paged or shared."""

import dataclasses
import importlib
import itertools
import math

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import gpu
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.triton_setup import (  # noqa: F401
    DEVICE,
    HALF,
    assert_right,
    describe,
    integers,
    interpreter_like_hardware,
    misaligned,
    pytestmark,
    random,
    seeded,
    sized,
)

attention_module = importlib.import_module("harnesses.kernels.gpu.attention")


def paginate(k, v, lengths, page):
    """Scatter packed keys and values over shuffled pages of one cache that is otherwise NaN."""
    most = math.ceil(max(lengths) / page)
    table = torch.randperm(len(lengths) * most, device=DEVICE).view(-1, most)
    cache = k.new_full((table.numel(), 2, page, *k.shape[1:]), math.nan)
    for pages, keys, values in zip(table, k.split(lengths), v.split(lengths), strict=True):
        position = torch.arange(len(keys), device=DEVICE)
        cache[pages[position // page], 0, position % page] = keys
        cache[pages[position // page], 1, position % page] = values
    return cache[:, 0], cache[:, 1], table.int()


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "group", "width", "page"),
    sized(
        [(HALF, 2, 3, 24, 16), (torch.float32, 2, 1, 16, 32)],
        [
            (HALF, 8, 4, 128, 16),
            (HALF, 4, 8, 128, 256),
            (HALF, 3, 3, 64, 48),
            (torch.float16, 2, 5, 128, 1),
            (HALF, 2, 1, 32, 64),
            (HALF, 2, 2, 256, 64),
            (torch.float16, 2, 7, 48, 32),
            (torch.float32, 2, 3, 48, 16),
        ],
    ),
    ids=str,
)
def test_attention_decodes_the_bits_of_its_prefill(dtype, kv_heads, group, width, page):
    lengths = sized([70, 0, 3], [1500, 0, 1, 64, 65, 333])
    offsets = [0, *itertools.accumulate(lengths)]
    q = random(offsets[-1], kv_heads * group, width, dtype=dtype)
    k, v = random(2, offsets[-1], kv_heads, width, dtype=dtype)
    scale = width**-0.5
    packed = describe(lengths, lengths, key_offsets=integers(offsets))
    whole = gpu.attention(q, k, v, packed, scale)
    reference = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x[start:end].double().transpose(0, 1) for x in (q, k, v)),
            is_causal=True,
            enable_gqa=True,
        ).transpose(0, 1)
        for start, end in itertools.pairwise(offsets)
        if end > start
    ]
    assert_right(whole, torch.cat(reference))

    last = (q[:, -group:], k[:, -1:], v[:, -1:])
    assert_same_bits(gpu.attention(*map(misaligned, last), packed, scale), whole[:, -group:])
    one_head = gpu.attention(q[:, :1], k[:, :1], v[:, :1], packed, scale)
    assert_same_bits(one_head, whole[:, :1])

    keys, values, table = paginate(k, v, lengths, page)
    for chunk in (1, 2, sized(9, 200)):  # decode, speculative decode, chunked prefill
        counts = [min(chunk, length) for length in lengths]
        rows = [
            row for end, n in zip(offsets[1:], counts, strict=True) for row in range(end - n, end)
        ]
        counts[1] = 1  # a query with no keys, and a padding row at either end
        rows = integers([-1, *rows[: counts[0]], -1, *rows[counts[0] :], -1])
        batch = describe(counts, lengths, first_query=1, block_table=table)
        expected = whole[rows].masked_fill(rows[:, None, None] < 0, 0)
        assert_same_bits(gpu.attention(q[rows], keys, values, batch, scale), expected)

    # Every step of the first sequence, each as a request of its own.
    steps = integers(range(0, lengths[0], sized(16, 1)))
    shared = table[:1].expand(len(steps), -1)
    for bound in (1, 100):
        batch = describe([1] * len(steps), (steps + 1).tolist(), block_table=shared)
        batch = dataclasses.replace(batch, max_queries=bound)
        assert_same_bits(gpu.attention(q[steps], keys, values, batch, scale), whole[steps])


@pytest.mark.parametrize(("dtype", "page"), sized([(HALF, 16)], [(HALF, 16), (torch.float32, 256)]))
def test_attention_has_the_same_bits_however_many_programs_share_the_keys(monkeypatch, dtype, page):
    lengths, width = sized([1030, 0, 513], [9000, 0, 513, 512, 1]), sized(16, 128)
    counts = [3, 1, 2, 1, 1][: len(lengths)]
    q = random(sum(counts) + 3, 4, width, dtype=dtype)
    k, v = random(2, sum(lengths), 1, width, dtype=dtype)
    keys, values, table = paginate(k, v, lengths, page)
    batch = describe(counts, lengths, first_query=1, block_table=table)
    q.new_empty = lambda *a, **k: torch.Tensor.new_empty(q, *a, **k).fill_(math.nan)
    launched, launch = [], attention_module.launch
    monkeypatch.setattr(
        attention_module, "launch", lambda *a, **k: launched.append(a[1]) or launch(*a, **k)
    )

    prefill = gpu.attention(q, keys, values, dataclasses.replace(batch, max_queries=99), 0.3)
    weights = (q[3].double() @ k[: lengths[0], 0].double().T * 0.3).softmax(1)
    assert_right(prefill[3], weights @ v[: lengths[0], 0].double(), slack=2)
    assert not prefill[[0, 4, -2, -1]].any()
    for workers in 1, 2, 3:
        launched.clear()
        monkeypatch.setattr(attention_module, "RESIDENT", workers * len(lengths))
        assert_same_bits(gpu.attention(q, keys, values, batch, 0.3), prefill)
        assert launched[0] == workers * len(lengths)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "page"),
    [(32, 4, 128, 16), (64, 8, 64, 16), (16, 2, 256, 1088), (128, 1, 576, 16), (12, 1, 576, 16)],
)
def test_specialised_prefill_has_the_general_kernels_bits_in_a_ragged_batch(
    monkeypatch, heads, kv_heads, width, page
):
    """More tiles than SMs, padding at both ends, and queries that have no keys."""
    counts = [700, 0, 40, 5, *[1] * 300, 130]
    lengths = [2100, 9, 7, 0, *range(3, 903, 3), 1025]
    q = random(sum(counts) + 203, heads, width)
    keys, values, table = paginate(*random(2, sum(lengths), kv_heads, width), lengths, page)
    values = keys[..., :512] if width == 576 else values
    sinks = 3 + random(heads) if width == 64 else None
    batch = describe(counts, lengths, first_query=3, block_table=table)
    assert attention_module.prefill.suits(q, keys, values, batch)
    out, graph = gpu.attention(q, keys, values, batch, 0.1, sinks=sinks), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gpu.attention(q, keys, values, batch, 0.1, out, sinks=sinks)
    monkeypatch.setattr(attention_module.prefill, "suits", lambda *_: False)
    expected = gpu.attention(q, keys, values, batch, 0.1, sinks=sinks)
    for _ in range(3):
        out.fill_(math.nan)
        graph.replay()
        assert_same_bits(out, expected)
