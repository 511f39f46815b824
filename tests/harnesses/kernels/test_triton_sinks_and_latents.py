"""Triton attention with sinks, narrow values and wide heads, at the shapes that have them."""

import dataclasses
import math

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import gpu
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.test_triton_attention import attention_module, paginate
from tests.harnesses.kernels.test_triton_backward import assert_gradients
from tests.harnesses.kernels.triton_setup import (  # noqa: F401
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


def formula(q, k, v, sinks=None, *, window):
    """For one sequence, whose queries are the last of its keys."""
    k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (k, v))
    first = len(k) - len(q)
    visible = q.new_ones((len(q), len(k))).tril(first).triu(first + 1 - (window or len(k)))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5).exp() * visible
    totals = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / totals, v)


each_shape = pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "width", "v_width", "window", "sunk"),
    sized(
        [(HALF, 4, 2, 24, 10, 30, True), (HALF, 32, 1, 264, 256, None, False)],
        [
            (HALF, 64, 8, 64, 64, None, True),
            (HALF, 64, 8, 64, 64, 128, True),
            (HALF, 128, 1, 576, 512, None, False),
            (HALF, 8, 1, 576, 512, None, False),
            (torch.float32, 16, 1, 576, 512, None, False),
            (HALF, 8, 1, 80, 64, None, False),
            (HALF, 16, 2, 256, 256, None, False),
            (HALF, 4, 1, 256, 256, 512, False),
        ],
    ),
    ids=str,
)


@each_shape
def test_decode_has_the_bits_of_the_prefill(
    monkeypatch, dtype, heads, kv_heads, width, v_width, window, sunk
):
    """The prefill reads a copy of the values, and decode a view of the paged keys."""
    length, count, scale = *sized((514 if sunk else 66, 2), (1500, 700)), width**-0.5
    q, k = random(count, heads, width, dtype=dtype), random(length, kv_heads, width, dtype=dtype)
    v, sinks = k[..., :v_width].clone(), 3 + random(heads, dtype=dtype) if sunk else None
    packed = describe([count], [length], key_offsets=integers([0]))
    packed = dataclasses.replace(packed, max_queries=max(count, 9))
    whole = gpu.attention(q, k, v, packed, scale, None, window, sinks)
    wide = (it.double() for it in (q, k, v, sinks) if it is not None)
    assert_right(whole, formula(*wide, window=window), slack=2)

    cache, _, table = paginate(k, k, [length], 16)
    table = torch.nn.functional.pad(table, (0, 32), value=-1)  # Room for a second KV split.
    launched, launch = [], attention_module.launch
    monkeypatch.setattr(
        attention_module, "launch", lambda *a, **k: launched.append(a[0]) or launch(*a, **k)
    )
    for row in sized([count - 1], [0, 223, 224, count - 1]):
        batch = describe([1], [length - count + row + 1], first_query=1, block_table=table)
        padded, out = q[[0, row]], torch.full_like(whole[:2], math.nan)
        gpu.attention(padded, cache, cache[..., :v_width], batch, scale, out, window, sinks)
        assert launched[-1] is attention_module._merge_spans
        assert_same_bits(out[1], whole[row])
        assert not out[0].any()


@each_shape
def test_gradients(dtype, heads, kv_heads, width, v_width, window, sunk):
    length, count, scale = *sized((40, 3) if sunk else (17, 1), (700, 333)), width**-0.5
    q, grad = (random(count + 2, heads, it, dtype=dtype) for it in (width, v_width))
    k, v = (random(length, kv_heads, it, dtype=dtype) for it in (width, v_width))
    sinks = 3 + random(heads, dtype=dtype) if sunk else None
    batch = describe([count], [length], first_query=1, key_offsets=integers([0]))

    def padded(q, *others):
        return torch.nn.functional.pad(formula(q[1:-1], *others, window=window), (0, 0, 0, 0, 1, 1))

    out = gpu.attention(q, k, v, batch, scale, None, window, sinks)
    found = gpu.attention_backward(grad, q, k, v, batch, scale, out, window, sinks)
    assert_gradients(found, padded, grad, q, k, v, *[sinks] * sunk, slack=3)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_sink_takes_no_weight_or_all_of_it_at_its_extremes():
    length = sized(9, 600)
    q, k, v = random(3, length, 2, sized(16, 64))
    operands = q, k, v, describe([length], [length], key_offsets=integers([0])), 0.2
    found = gpu.attention(*operands, sinks=q.new_tensor([-math.inf, 1000]))
    assert_same_bits(found[:, 0], gpu.attention(*operands)[:, 0])
    assert not found[:, 1].any()
