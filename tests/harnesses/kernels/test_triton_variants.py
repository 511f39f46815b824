"""Triton's sliding windows and grouped routing."""

import math

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import cpu, gpu
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.test_triton_attention import attention_module, paginate
from tests.harnesses.kernels.test_triton_backward import assert_gradients
from tests.harnesses.kernels.triton_setup import (  # noqa: F401
    assert_right,
    describe,
    integers,
    interpreter_like_hardware,
    pytestmark,
    random,
    seeded,
    sized,
)

WIDTH = sized(16, 128)


def formula(q, k, v, window):
    """For one sequence, whose queries are the last of its keys."""
    first = len(k) - len(q)
    visible = q.new_ones((len(q), len(k)), dtype=torch.bool).tril(first).triu(first + 1 - window)
    heads = (it.double().transpose(0, 1) for it in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads, visible, scale=0.2, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize(
    ("length", "count", "window"),
    sized([(1060, 40, 20), (1040, 9, 520)], [(3000, 3000, 100), (9000, 2000, 4096), (99, 99, 1)]),
)
def test_a_window_decodes_the_bits_of_its_prefill(monkeypatch, length, count, window):
    """The queries, or their windows' edges, cross from one KV split to the next."""
    q, (k, v) = random(count, 2, WIDTH), random(2, length, 1, WIDTH)
    packed = describe([count], [length], key_offsets=integers([0]))
    whole = gpu.attention(q, k, v, packed, 0.2, window=window)
    assert_right(whole, formula(q, k, v, window), slack=2)

    for stop, chunk in (count // 2, 1), (count, 3):
        seen = length - count + stop
        for it in k, v:
            it[: max(0, seen - chunk + 1 - window)] = math.nan
        keys, values, table = paginate(k, v, [length], 16)
        batch, rows = describe([chunk], [seen], block_table=table), slice(stop - chunk, stop)
        for programs in 1, 3:
            monkeypatch.setattr(attention_module, "RESIDENT", programs)
            found = gpu.attention(q[rows], keys, values, batch, 0.2, window=window)
            assert_same_bits(found, whole[rows])


def test_a_window_that_hides_nothing_changes_no_bit():
    """On Hopper, this holds the general kernel to the specialised one."""
    length = sized(20, 1500)
    q, k, v = random(3, length, 2, WIDTH)
    batch = describe([length], [length], key_offsets=integers([0]))
    whole = gpu.attention(q, k, v, batch, 0.2)
    assert_same_bits(gpu.attention(q, k, v, batch, 0.2, window=length), whole)


@pytest.mark.parametrize(
    ("length", "count", "window"), sized([(200, 100, 7)], [(1500, 1500, 100), (1500, 700, 333)])
)
def test_a_windows_gradients(length, count, window):
    (grad, q), (k, v) = random(2, count, sized(1, 4), WIDTH), random(2, length, 1, WIDTH)
    batch = describe([count], [length], key_offsets=integers([0]))
    out = gpu.attention(q, k, v, batch, 0.2, window=window)
    found = gpu.attention_backward(grad, q, k, v, batch, 0.2, out, window)
    assert_gradients(found, lambda *it: formula(*it, window), grad, q, k, v, slack=2)


@pytest.mark.parametrize(("experts", "groups", "kept"), sized([(12, 4, 2)], [(160, 8, 3)]))
def test_groups_are_chosen_as_on_a_cpu(experts, groups, kept):
    scores, bias = random(sized(6, 500), experts, dtype=torch.float64), random(experts).float() / 9
    choice = 4, True, 2.5, None, groups, kept
    for given in bias, bias * 0:
        scores[0] = 0  # Without a bias, every group ties.
        probs, ids = gpu.top_sigmoids(scores, given, *choice)
        expected = cpu.top_sigmoids(scores.cpu(), given.cpu(), *choice)
        assert_same_bits(ids, expected[1])
        assert_right(probs.cpu(), expected[0].double())
        assert not torch.equal(ids, gpu.top_sigmoids(scores, given, *choice[:4])[1])
