import pytest
import torch

from harnesses.kernels import swiglu
from tests.harnesses.kernels import checks


@pytest.fixture
def inputs(randn):
    return randn(41, 777, scale=3), randn(41, 777), randn(41, dtype=torch.float32).sigmoid()


def formula(gate, up, probs=None):
    return gate / (1 + torch.exp(-gate)) * up * (1 if probs is None else probs[:, None])


def test_rows_are_independent(inputs):
    checks.assert_rows_independent(swiglu, *inputs)


@pytest.mark.parametrize("count", [2, 3], ids=["dense", "weighted"])
def test_matches_float64(inputs, count):
    checks.assert_matches_float64(swiglu, formula, *inputs[:count])


def test_layout_is_ignored(inputs):
    checks.assert_layout_ignored(swiglu, *inputs)


def test_rounds_once(inputs):
    gate, up, probs = inputs
    expected = swiglu(gate.float(), up.float(), probs).to(gate.dtype)
    checks.assert_same_bits(swiglu(gate, up, probs), expected)


def test_extreme_gates_saturate_and_nan_survives(device, dtype):
    gate = torch.tensor([[-6e4, -200, 0, 200, 6e4, torch.nan]], dtype=dtype, device=device)
    result = swiglu(gate, torch.ones_like(gate))
    torch.testing.assert_close(result, gate.relu(), rtol=0, atol=0, equal_nan=True)
