from functools import partial

import pytest
import torch
import torch.nn.functional as F

from harnesses.kernels import linear, row_parallel_linear
from tests.harnesses.kernels import checks


def test_rows_are_independent(randn):
    operator = partial(row_parallel_linear, weight=randn(37, 300), bias=randn(37), slices=4)
    checks.assert_rows_independent(operator, randn(70, 300))


def test_matches_float64(randn):
    inputs = randn(21, 300), randn(37, 300), randn(37)
    checks.assert_matches_float64(partial(row_parallel_linear, slices=4), F.linear, *inputs)


@pytest.mark.parametrize("gather", [None, torch.clone])
def test_one_slice_is_linear(randn, gather):
    inputs = randn(21, 300), randn(37, 300), randn(37)
    checks.assert_same_bits(row_parallel_linear(*inputs, gather=gather), linear(*inputs))


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_agree_with_one_wide_matrix(randn, ranks):
    x, weight, bias = randn(21, 300).requires_grad_(), randn(37, 300), randn(37)
    whole = row_parallel_linear(x, weight, bias, slices=4)
    grad = randn(21, 37)
    whole.backward(grad)

    xs = [shard.detach().contiguous().requires_grad_() for shard in x.chunk(ranks, 1)]
    weights = [shard.contiguous() for shard in weight.chunk(ranks, 1)]
    sent = []

    def record(partials):
        sent.append(partials)
        return partials

    for shard in zip(xs, weights, strict=True):
        row_parallel_linear(*shard, bias, 4 // ranks, record)
    for shard in zip(xs, weights, strict=True):
        result = row_parallel_linear(*shard, bias, 4 // ranks, lambda _: torch.cat(sent))
        checks.assert_same_bits(result, whole)
        result.backward(grad)
    checks.assert_close(torch.cat([shard.grad for shard in xs], 1), x.grad.double(), roundings=2)


def test_partials_fold_from_the_left(device):
    x = torch.tensor([[2.0**24, 1.0, -(2.0**24), 1.0]], device=device)
    assert row_parallel_linear(x, torch.ones_like(x), slices=4).item() == 1


def test_bad_slices_and_gathers_are_refused():
    x = torch.ones(2, 10)
    with pytest.raises(ValueError, match="slices=3 does not divide K=10"):
        row_parallel_linear(x, x, slices=3)
    with pytest.raises(ValueError, match="result of gather has shape"):
        row_parallel_linear(x, x, gather=lambda partials: partials.sum(0))
