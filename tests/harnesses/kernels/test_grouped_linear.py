from itertools import pairwise

import pytest
import torch

from harnesses.kernels import grouped_linear, linear
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.checks import int32

OFFSETS = [0, 0, 1, 140, 140, 157]


@pytest.fixture
def inputs(randn):
    return randn(163, 203), randn(5, 67, 203)


def by_expert(product, x, weight):
    spans = pairwise(OFFSETS)
    parts = [product(x[start:end], w) for (start, end), w in zip(spans, weight, strict=True)]
    return torch.cat([*parts, x.new_zeros(len(x) - OFFSETS[-1], weight.shape[1])])


def grouped(x, weight):
    return grouped_linear(x, weight, int32(OFFSETS, x.device))


def test_rows_have_the_bits_of_linear_and_the_rest_are_zeros(inputs):
    x, weight = inputs
    x[OFFSETS[-1] :] = weight[0] = torch.nan
    checks.assert_same_bits(grouped(x, weight), by_expert(linear, x, weight))


@pytest.mark.parametrize(("columns", "depth"), [(67, 203), (72, 208)])
def test_matches_float64(randn, columns, depth):
    inputs = randn(163, depth), randn(5, columns, depth)
    checks.assert_matches_float64(
        grouped, lambda *leaves: by_expert(torch.nn.functional.linear, *leaves), *inputs
    )


def test_layout_is_ignored(inputs, device):
    checks.assert_layout_ignored(grouped_linear, *inputs, int32(OFFSETS, device))


@pytest.mark.parametrize("offsets", [[0, 3, 2], [0, 2, 5], [-1, 2, 4]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match="offsets must not decrease"):
        grouped_linear(torch.ones(4, 8), torch.ones(2, 3, 8), int32(offsets))
