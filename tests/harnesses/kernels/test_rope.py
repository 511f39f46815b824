import pytest
import torch

from harnesses.kernels import rope, rope_table
from tests.harnesses.kernels import checks

FREQUENCIES = torch.tensor([10000 ** -(index / 11) for index in range(11)])


@pytest.fixture
def table(device):
    return rope_table(FREQUENCIES, 500).to(device)


@pytest.fixture
def positions(device):
    return torch.arange(45, device=device) * 37 % 500


def formula(x, positions, table):
    cos, sin = table[positions, None].chunk(2, -1)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def test_rows_are_independent(randn, positions, table):
    checks.assert_rows_independent(lambda x, at: rope(x, at, table), randn(45, 3, 22), positions)


def test_products_are_rounded_separately(randn, positions, table):
    x = randn(45, 3, 22)
    expected = formula(x.float(), positions, table).to(x.dtype)
    checks.assert_same_bits(rope(x, positions.int(), table), expected)


def test_matches_float64(randn, positions, table):
    checks.assert_matches_float64(
        lambda x: rope(x, positions, table),
        lambda x: formula(x, positions, table.double()),
        randn(45, 3, 22),
    )


def test_layout_is_ignored(randn, positions, table):
    checks.assert_layout_ignored(rope, randn(45, 3, 22), positions, table)


def test_table_is_float64_trigonometry_rounded_once():
    angles = (torch.arange(131072.0)[:, None] * FREQUENCIES).double()
    expected = (torch.cat([angles.cos(), angles.sin()], 1) * 1.25).float()
    checks.assert_same_bits(rope_table(FREQUENCIES, 131072, 1.25), expected)


@pytest.mark.parametrize("position", [-1, 4])
def test_a_position_outside_the_table_is_refused(position):
    with pytest.raises(ValueError, match="outside the table's 4 rows"):
        rope(torch.ones(1, 1, 22), torch.tensor([position]), rope_table(FREQUENCIES, 4))


def test_a_narrow_table_rotates_the_start_of_each_head(randn, device):
    x, positions = randn(9, 3, 30), torch.arange(9, device=device)
    table = rope_table(FREQUENCIES, 9).to(device)
    result = rope(x.requires_grad_(), positions, table)
    checks.assert_same_bits(result[..., :22], rope(x[..., :22].clone(), positions, table))
    checks.assert_same_bits(result[..., 22:], x[..., 22:])
    (gradient,) = torch.autograd.grad(result, x, x.detach())
    checks.assert_same_bits(gradient[..., 22:], x[..., 22:])
