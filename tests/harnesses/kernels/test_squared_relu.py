import pytest
import torch

from harnesses.kernels import squared_relu
from tests.harnesses.kernels import checks


@pytest.fixture
def inputs(randn):
    return randn(41, 777), randn(41, dtype=torch.float32).sigmoid()


def formula(x, probs=None):
    return x.relu() * x.relu() * (1 if probs is None else probs[:, None])


def test_rows_are_independent(inputs):
    checks.assert_rows_independent(squared_relu, *inputs)


@pytest.mark.parametrize("count", [1, 2], ids=["dense", "weighted"])
def test_matches_float64(inputs, count):
    checks.assert_matches_float64(squared_relu, formula, *inputs[:count])


def test_layout_is_ignored(inputs):
    checks.assert_layout_ignored(squared_relu, *inputs)


def test_rounds_once(inputs):
    x, probs = inputs
    checks.assert_same_bits(squared_relu(x, probs), formula(x.float(), probs).to(x.dtype))


def test_nan_survives(device, dtype):
    assert squared_relu(torch.full((1, 3), torch.nan, dtype=dtype, device=device)).isnan().all()
