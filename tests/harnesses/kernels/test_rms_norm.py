from functools import partial

import pytest
import torch

from harnesses.kernels import rms_norm
from tests.harnesses.kernels import checks


def formula(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


@pytest.mark.parametrize("width", [7, 1031])
def test_rows_are_independent(randn, width):
    operator = partial(rms_norm, weight=randn(width), eps=1e-5)
    checks.assert_rows_independent(operator, randn(300, width))


@pytest.mark.parametrize("width", [7, 1031])
def test_matches_float64(randn, width):
    inputs = randn(33, width), randn(width)
    checks.assert_matches_float64(partial(rms_norm, eps=0.1), partial(formula, eps=0.1), *inputs)


def test_layout_is_ignored(randn):
    checks.assert_layout_ignored(partial(rms_norm, eps=1e-5), randn(9, 1031), randn(1031))


def test_rounds_once(randn):
    x, weight = randn(33, 1031), randn(1031, dtype=torch.float32)
    exact = formula(x.double(), weight.double(), 1e-5)
    error = (rms_norm(x, weight, 1e-5).double() - exact).abs()
    assert (error <= (torch.finfo(x.dtype).eps / 2 + 1e-6) * exact.abs() + 2.0**-25).all()
