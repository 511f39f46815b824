import pytest
import torch

from harnesses.kernels import mamba_scan
from tests.harnesses.kernels import checks, recurrent
from tests.harnesses.kernels.recurrent import packed

LENGTHS = [1, 150, 2, 40]
HEADS, WIDTH, GROUPS, SIZE = 6, 11, 2, 21


@pytest.fixture
def inputs(randn):
    shapes = (HEADS, WIDTH), (HEADS,), (GROUPS, SIZE), (GROUPS, SIZE)
    streams = [randn(sum(LENGTHS), *shape) for shape in shapes]
    return *streams, randn(HEADS), randn(HEADS), randn(HEADS) - 3


@pytest.mark.parametrize("seed", range(3))
def test_any_schedule_gives_the_same_bits(inputs, device, seed):
    state = torch.empty(8, 2, HEADS, WIDTH, SIZE, device=device)[:, 1]  # One layer of a cache.
    recurrent.assert_any_schedule_gives_the_same_bits(
        lambda *it: mamba_scan(*it[:4], *inputs[4:], *it[4:]), inputs[:4], LENGTHS, state, seed
    )


def test_matches_float64(inputs, device):
    formula = recurrent.each_sequence(recurrent.scan_formula, LENGTHS, 4)
    batch = packed(LENGTHS, device)
    checks.assert_matches_float64(lambda *it: mamba_scan(*it, batch), formula, *inputs)


def test_layout_is_ignored(inputs, device):
    checks.assert_layout_ignored(lambda *it: mamba_scan(*it, packed(LENGTHS, device)), *inputs)


def test_a_group_of_heads_needs_no_other(inputs, device):
    """Tensor parallelism gives each rank whole groups."""
    halves = [it.chunk(2, min(it.dim() - 1, 1))[1] for it in inputs]
    batch = packed(LENGTHS, device)
    checks.assert_same_bits(mamba_scan(*halves, batch), mamba_scan(*inputs, batch)[:, 3:])


@pytest.mark.parametrize("rows", [0, 9])
def test_padding_stays_out_of_the_gradients(inputs, device, rows):
    streams = [stream[:rows].clone() for stream in inputs[:4]]
    for stream in streams:
        stream[:2], stream[5:] = torch.nan, torch.nan
    leaves = [it.requires_grad_() for it in (*streams, *inputs[4:])]
    batch = packed([3, 2], device, [0, -1], start=2) if rows else packed([], device)
    gradients = torch.autograd.grad(mamba_scan(*leaves, batch).sum(), leaves)
    assert all(it.isfinite().all() and bool(it.any()) == bool(rows) for it in gradients)
    assert not any(it[:2].any() or it[5:].any() for it in gradients[:4])


def test_a_state_that_would_round_or_be_copied_is_refused(inputs, device):
    state, batch = torch.zeros(4, HEADS, WIDTH, SIZE, device=device), packed(LENGTHS, device)
    with pytest.raises(ValueError, match=r"state is torch\.bfloat16\. Expected torch\.float32"):
        mamba_scan(*inputs, batch, state.bfloat16())
    with pytest.raises(ValueError, match="a slot must be contiguous"):
        mamba_scan(*inputs, batch, state.mT.contiguous().mT)
