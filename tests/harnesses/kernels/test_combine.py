import torch

from harnesses.kernels import combine
from tests.harnesses.kernels import checks


def test_rows_are_independent(randn):
    checks.assert_rows_independent(combine, randn(41, 5, 777))


def test_matches_float64(randn):
    checks.assert_matches_float64(combine, lambda outputs: outputs.sum(1), randn(41, 5, 777))


def test_layout_is_ignored(randn):
    checks.assert_layout_ignored(combine, randn(41, 5, 777))


def test_slots_are_added_in_order_in_float64(device):
    slots = torch.tensor([[2.0**40, 1, -(2.0**40), 1], [2.0**60, 1, -(2.0**60), 1]], device=device)
    assert combine(slots.unsqueeze(-1)).tolist() == [[2], [1]]


def test_the_sum_is_rounded_to_float32_first(device):
    # Rounded directly, the last slot would break the tie upwards.
    slots = torch.tensor([1, 2.0**-8, 2.0**-40], dtype=torch.bfloat16, device=device)
    assert combine(slots.view(1, 3, 1)).item() == 1
