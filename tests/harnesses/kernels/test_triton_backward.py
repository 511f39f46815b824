"""The Triton backward passes, against autograd in float64."""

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


def assert_gradients(found, formula, grad, *inputs, slack=1):
    leaves = [it.double().requires_grad_() for it in inputs]
    expected = torch.autograd.grad(formula(*leaves), leaves, grad.double())
    for gradient, exact, value in zip(found, expected, inputs, strict=True):
        assert_right(gradient.to(value.dtype), exact, slack)


@pytest.mark.parametrize(("rows", "width"), sized([(19, 70)], [(20_001, 128), (1100, 4096)]))
def test_rms_norm(rows, width):
    grad, x, weight = random(rows, width), misaligned(random(rows, width)), random(width)
    found = gpu.rms_norm_backward(grad, x, weight, 1e-3)
    assert_gradients(found, lambda x, w: torch.rms_norm(x, [width], w, 1e-3), grad, x, weight)


def test_rope_in_reverse_undoes_the_rotation():
    x, angles = random(9, 3, 48), random(9, 24, dtype=torch.float32)
    where = integers(range(9)), torch.cat([angles.cos(), angles.sin()], 1)
    assert_right(gpu.rope(gpu.rope(x, *where), *where, reverse=True), x.double(), slack=2)


def test_activations():
    grad, gate, up = (3 * random(9, 3 * 600)).chunk(3, -1)
    probs, silu = torch.rand(9, device=DEVICE), torch.nn.functional.silu
    found = gpu.activation_backward(grad, gate, up, probs)
    assert_gradients(found, lambda g, u, p: silu(g) * u * p[:, None], grad, gate, up, probs)
    found = gpu.activation_backward(grad, gate, None, None)
    assert_gradients(found[:1], lambda x: x.relu().square(), grad, gate)


def test_log_softmax():
    logits = misaligned(4 * random(3, sized(4099, 151_936)))
    logits[1, :4096] = -math.inf
    grad, tokens = random(3, dtype=torch.float32), torch.tensor([0, 4098, 77], device=DEVICE)
    found = [gpu.log_softmax_backward(grad, logits, tokens)]
    assert_gradients(found, lambda x: x.log_softmax(1)[range(3), tokens], grad, logits)


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "group", "width"),
    sized(
        [(HALF, 2, 3, 24)],
        [(HALF, 8, 4, 128), (HALF, 3, 3, 48), (HALF, 2, 2, 256), (torch.float32, 2, 3, 48)],
    ),
    ids=str,
)
def test_attention_with_chunks_padding_and_shared_keys(dtype, kv_heads, group, width):
    long = sized(140, 1500)
    counts, lengths, firsts = [sized(50, long), 2, 3, 5], [long, 0, 9, 5], [0, 0, 0, long + 1]
    batch = describe(counts, lengths, first_query=1, key_offsets=integers(firsts))
    grad, q = random(2, sum(counts) + 2, kv_heads * group, width, dtype=dtype)
    k, v = random(2, long + 7, kv_heads, width, dtype=dtype)

    def formula(q, k, v):
        out, ends = torch.zeros_like(q), itertools.accumulate(counts, initial=1)
        for start, count, length, first in zip(ends, counts, lengths, firsts, strict=False):
            rows, keys = slice(start, start + count), slice(first, first + length)
            if length:
                out[rows] = torch.nn.functional.scaled_dot_product_attention(
                    *(it.transpose(0, 1) for it in (q[rows], k[keys], v[keys])),
                    q.new_ones((count, length), dtype=torch.bool).tril(length - count),
                    scale=0.1,
                    enable_gqa=True,
                ).transpose(0, 1)
        return out

    out = gpu.attention(q, k, v, batch, 0.1)
    found = gpu.attention_backward(grad, q, k, v, batch, 0.1, out)
    assert_gradients(found, formula, grad, q, k, v, slack=2)
    for again, first in zip(
        gpu.attention_backward(grad, q, k, v, batch, 0.1, out), found, strict=True
    ):
        assert_same_bits(again, first)
