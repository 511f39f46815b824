import pytest
import torch
import torch.nn.functional as F

from harnesses.kernels import linear
from tests.harnesses.kernels import checks

SHAPES = [(37, 1, 5), (131, 67, 77), (300, 130, 2051)]


@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_rows_are_independent(randn, rows, columns, depth):
    weight, bias = randn(columns, depth), randn(columns)
    checks.assert_rows_independent(lambda x: linear(x, weight, bias), randn(rows, depth))


@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_matches_float64(randn, rows, columns, depth):
    inputs = randn(rows, depth), randn(columns, depth), randn(columns)
    checks.assert_matches_float64(linear, F.linear, *inputs)


def test_a_shard_of_columns_keeps_its_bits(randn):
    x, weight = randn(19, 333), randn(150, 333)
    checks.assert_same_bits(linear(x, weight[49:98]), linear(x, weight)[:, 49:98])


def test_layout_is_ignored(randn):
    checks.assert_layout_ignored(linear, randn(19, 77), randn(35, 77), randn(35))


def test_bias_is_added_before_the_only_rounding(device, dtype):
    x = torch.tensor([[1.0, 2.0**-12]], dtype=dtype, device=device)
    result = linear(x, torch.ones_like(x), -x[0, :1])
    checks.assert_same_bits(result, x[:, 1:])


def test_a_weight_changed_in_place_is_seen(randn):
    x, weight, update = randn(40, 64), randn(24, 64), randn(24, 64)
    linear(x, weight)
    weight.data.copy_(update)
    checks.assert_same_bits(linear(x, weight), linear(x, update))


def test_a_result_can_be_changed_in_place_under_autograd(randn):
    x, weight = randn(3, 16).requires_grad_(), randn(5, 16)
    linear(x, weight).mul_(2).sum().backward()
    checks.assert_close(x.grad, 2 * weight.double().sum(0).expand(3, 16))


@pytest.mark.parametrize(
    ("x", "weight", "message"),
    [
        (torch.ones(2, 3, 4), torch.ones(5, 4), r"x has shape \[2, 3, 4\]. Expected \[rows, K\]"),
        (torch.ones(2, 4), torch.ones(5, 3), r"weight has shape \[5, 3\]. Expected \[N, 4\]"),
        (torch.ones(2, 4), torch.ones(5, 4).half(), "weight is torch.float16"),
        (torch.ones(2, 4).double(), torch.ones(5, 4).double(), "x is torch.float64"),
        (torch.ones(2, 4), torch.ones(5, 4, device="meta"), "weight is on meta"),
        (torch.ones(2, 4, device="meta"), torch.ones(5, 4, device="meta"), "no back end for meta"),
    ],
)
def test_bad_input_is_named(x, weight, message):
    with pytest.raises(ValueError, match=message):
        linear(x, weight)
