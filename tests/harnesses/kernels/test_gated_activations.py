"""`geglu`, `clamped_swiglu` and `sigmoid_gate`."""

import math
from functools import partial

import pytest
import torch

from harnesses.kernels import clamped_swiglu, geglu, sigmoid_gate
from tests.harnesses.kernels import checks


def gelu_times(gate, up):
    return gate / 2 * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) * up


def clamped(gate, up, probs=None, limit=7.0):
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate / (1 + (-1.702 * gate).exp()) * (up + 1) * (1 if probs is None else probs[:, None])


def gated(x, gate):
    return x / (1 + (-gate).exp())


@pytest.fixture(params=["geglu", "clamped", "clamped and weighted", "gates", "one gate"])
def case(request, randn):
    """An operator, its formula and its inputs."""
    first, second = randn(41, 777, scale=4), randn(41, 777, scale=4)
    probs = randn(41, dtype=torch.float32).sigmoid()
    lower = [partial(it, limit=2.3) for it in (clamped_swiglu, clamped)]
    return {
        "geglu": (geglu, gelu_times, (first, second)),
        "clamped": (clamped_swiglu, clamped, (first, second)),
        "clamped and weighted": (*lower, (first, second, probs)),
        "gates": (sigmoid_gate, gated, (first, second)),
        "one gate": (sigmoid_gate, gated, (first, second[:, :1])),
    }[request.param]


def test_a_row_depends_on_its_own_values_alone(case):
    operator, _, inputs = case
    checks.assert_rows_independent(operator, *inputs)
    checks.assert_layout_ignored(operator, *inputs)


def test_matches_float64(case):
    operator, formula, inputs = case
    checks.assert_matches_float64(operator, formula, *inputs)


def test_rounds_once(case):
    operator, _, inputs = case
    expected = operator(*(it.float() for it in inputs)).to(inputs[0].dtype)
    checks.assert_same_bits(operator(*inputs), expected)


def test_extreme_values_saturate_and_nan_survives(device, dtype):
    extreme = torch.tensor([[-6e4, -200, 0, 200, 6e4, torch.nan]], dtype=dtype, device=device)
    ones = torch.ones_like(extreme)
    for result, expected in [
        (geglu(extreme, ones), [0, 0, 0, 200, 6e4, torch.nan]),
        (clamped_swiglu(extreme, ones, limit=16), [0, 0, 0, 32, 32, torch.nan]),
        (clamped_swiglu(16 * ones, extreme, limit=16), [-240, -240, 16, 272, 272, torch.nan]),
        (sigmoid_gate(ones, extreme), [0, 0, 0.5, 1, 1, torch.nan]),
    ]:
        expected = extreme.new_tensor([expected])
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_bad_arguments_are_refused():
    x = torch.ones(3, 8)
    with pytest.raises(ValueError, match=r"gate has shape \[3, 2\]\. Expected \[3, 8\]"):
        sigmoid_gate(x, x[:, :2])
    for limit in 0, -1, math.nan:
        with pytest.raises(ValueError, match="Use a positive number"):
            clamped_swiglu(x, x, limit=limit)
