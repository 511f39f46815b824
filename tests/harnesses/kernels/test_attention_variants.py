"""Attention with sinks, and with values narrower than the keys."""

import pytest
import torch

from harnesses.kernels import AttentionBatch, Kernels, attention, fusions
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.checks import int32
from tests.harnesses.kernels.test_attention import LENGTHS, SCALE, STARTS, packed, paginate, steps

WIDTH, NARROW = 72, 40  # On a CPU they are padded to different sizes.


@pytest.fixture
def inputs(randn):
    q, k = (randn(STARTS[-1], count, WIDTH) for count in (4, 2))
    return q, k, randn(STARTS[-1], 2, NARROW), 2 + randn(4)


def prefill(q, k, v, sinks=None, window=None):
    return attention(q, k, v, packed(LENGTHS, LENGTHS, STARTS, q.device), SCALE, window, sinks)


def formula(q, k, v, sinks=None, window=None):
    k, v = (it.repeat_interleave(2, 1) for it in (k, v))
    sequence = torch.repeat_interleave(torch.tensor(LENGTHS)).to(q.device)
    visible = (sequence[:, None] == sequence).tril().triu(1 - (window or len(q)))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * SCALE).exp() * visible
    totals = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / totals, v)


@pytest.mark.parametrize("window", [None, 45])
def test_values_and_gradients_with_sinks_match_float64(inputs, window):
    functions = (lambda *it, f=f: f(*it, window) for f in (prefill, formula))
    checks.assert_matches_float64(*functions, *inputs, roundings=2)


def test_values_that_are_a_view_of_the_keys_add_to_their_gradient(inputs):
    functions = (lambda q, k, f=f: f(q, k, k[..., :NARROW]) for f in (prefill, formula))
    checks.assert_matches_float64(*functions, *inputs[:2], roundings=2)


def test_narrow_values_have_the_bits_of_those_columns(inputs):
    q, k, *_ = inputs
    checks.assert_same_bits(prefill(q, k, k[..., :NARROW]), prefill(q, k, k)[..., :NARROW])


def test_a_sink_takes_no_weight_or_all_of_it_at_its_extremes(inputs):
    *qkv, sinks = inputs
    checks.assert_same_bits(prefill(*qkv, torch.full_like(sinks, -torch.inf)), prefill(*qkv))
    assert not prefill(*qkv, torch.full_like(sinks, 1000)).any()


@pytest.mark.parametrize(("page_size", "chunk", "window"), [(16, 1, None), (5, 45, 33)])
def test_chunks_on_a_paged_cache_equal_the_prefill(inputs, page_size, chunk, window):
    q, k, _, sinks = inputs
    expected = prefill(q, k, k[..., :NARROW].clone(), sinks, window)
    for rows, queries, keys in list(steps(chunk))[:: 32 if chunk == 1 else 1]:
        cache, _, table = paginate(k, k, keys, page_size)
        offsets = int32([0, *queries], q.device).cumsum(0, dtype=torch.int32)
        batch = AttentionBatch(offsets, int32(keys, q.device), chunk, block_table=table)
        out = torch.full_like(expected[rows], torch.nan)
        operands = q[rows], cache, cache[..., :NARROW], batch, SCALE, window, sinks
        with torch.no_grad():
            fusions.attention_into(Kernels(), out, *operands)
        checks.assert_same_bits(out, expected[rows])


def test_a_shard_of_heads_keeps_its_bits(inputs):
    *qkv, sinks = inputs
    shards = *(it.chunk(2, 1)[1] for it in qkv), sinks[2:]
    checks.assert_same_bits(prefill(*shards), prefill(*inputs).chunk(2, 1)[1])


def test_layout_and_the_sinks_dtype_are_ignored(inputs):
    checks.assert_layout_ignored(prefill, *inputs)
    checks.assert_same_bits(prefill(*inputs[:3], inputs[3].float()), prefill(*inputs))


def test_rows_without_keys_give_the_sinks_no_gradient(inputs):
    q, k, v, sinks = inputs

    def gradient(q, *layout):
        leaf = sinks.float().detach().requires_grad_()
        result = attention(q, k, v, packed(*layout, q.device), SCALE, sinks=leaf)
        return torch.autograd.grad(result.sum(), leaf)[0]

    padded = gradient(q[:9], [2, 0, 3], [0, 5, 8], [0, 0, 5])
    torch.testing.assert_close(padded, gradient(q[2:5], [3], [8], [5]))


def test_sinks_or_values_of_another_shape_are_refused():
    q, batch = torch.ones(1, 2, 8), packed([1], [1], [0], "cpu")
    with pytest.raises(ValueError, match=r"sinks has shape \[4\]. Expected \[2\]"):
        attention(q, q, q, batch, SCALE, sinks=torch.ones(4))
    with pytest.raises(ValueError, match="v has heads of 9"):
        attention(q, q, torch.ones(1, 2, 9), batch, SCALE)


@pytest.mark.parametrize("rotated", [16, 64])
def test_the_fused_norm_and_rope_take_a_partial_table_and_a_float32_weight(randn, device, rotated):
    x, weight, kernels = randn(5, 3, 64), 1 + randn(64, dtype=torch.float32), Kernels()
    where = int32([3, 0, 1, 8, 2], device), randn(9, rotated, dtype=torch.float32)
    expected = kernels.rope(kernels.rms_norm(x.flatten(0, 1), weight, 1e-3).view(x.shape), *where)
    with torch.no_grad():
        checks.assert_same_bits(fusions.rms_norm_rope(kernels, x, weight, 1e-3, *where), expected)
