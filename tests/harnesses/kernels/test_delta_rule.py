import pytest
import torch

from harnesses.kernels import delta_rule
from tests.harnesses.kernels import checks, recurrent
from tests.harnesses.kernels.recurrent import packed

LENGTHS = [1, 150, 2, 40]
HEADS, WIDTH, GROUPS, SIZE = 6, 11, 2, 21


@pytest.fixture
def inputs(randn):
    shapes = (GROUPS, SIZE), (GROUPS, SIZE), (HEADS, WIDTH), (HEADS,), (HEADS,)
    streams = [randn(sum(LENGTHS), *shape) for shape in shapes]
    return *streams, randn(HEADS), randn(HEADS) - 3


def test_any_schedule_gives_the_same_bits(inputs, device):
    state = torch.empty(8, 2, HEADS, WIDTH, SIZE, device=device)[:, 1]  # One layer of a cache.
    recurrent.assert_any_schedule_gives_the_same_bits(
        lambda *it: delta_rule(*it[:5], *inputs[5:], *it[5:]), inputs[:5], LENGTHS, state, 0
    )


def test_matches_float64(inputs, device):
    formula = recurrent.each_sequence(recurrent.delta_formula, LENGTHS, 5)
    batch = packed(LENGTHS, device)
    roundings = 2 if device == "cuda" else 1  # There, the backward pass rounds its operands.
    checks.assert_matches_float64(
        lambda *it: delta_rule(*it, batch), formula, *inputs, roundings=roundings
    )


@pytest.mark.parametrize("dtype", [torch.float32])
def test_equal_keys_that_overwrite_and_never_decay_keep_their_gradients(inputs, device):
    """The hardest system for the chunked form. Zeros have no direction, and must stay finite."""
    q, k, v, a, b, a_log, dt_bias = inputs
    k[:], q[5], k[7] = k[0].clone(), 0, 0
    formula = recurrent.each_sequence(recurrent.delta_formula, LENGTHS, 5)
    batch, given = packed(LENGTHS, device), (q, k, v, a, b + 4, a_log - 5, dt_bias)
    checks.assert_matches_float64(  # The decay's gradient is what is left of sums that cancel.
        lambda *it: delta_rule(*it, batch), formula, *given, roundings=10_000
    )


def test_layout_is_ignored(inputs, device):
    checks.assert_layout_ignored(lambda *it: delta_rule(*it, packed(LENGTHS, device)), *inputs)


def test_a_group_of_heads_needs_no_other(inputs, device):
    """Tensor and context parallelism give each rank whole groups."""
    halves = [it.chunk(2, min(it.dim() - 1, 1))[1] for it in inputs]
    batch = packed(LENGTHS, device)
    checks.assert_same_bits(delta_rule(*halves, batch), delta_rule(*inputs, batch)[:, 3:])


@pytest.mark.parametrize("rows", [0, 9])
def test_padding_stays_out_of_the_gradients(inputs, device, rows):
    streams = [stream[:rows].clone() for stream in inputs[:5]]
    grad = torch.ones_like(streams[2])
    for stream in *streams, grad:
        stream[:2], stream[5:] = torch.nan, torch.nan
    leaves = [it.requires_grad_() for it in (*streams, *inputs[5:])]
    batch = packed([3, 2], device, [0, -1], start=2) if rows else packed([], device)
    gradients = torch.autograd.grad(delta_rule(*leaves, batch), leaves, grad)
    assert all(it.isfinite().all() and bool(it.any()) == bool(rows) for it in gradients)
    assert not any(it[:2].any() or it[5:].any() for it in gradients[:5])


@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_bad_states_and_shapes_are_refused(inputs, device):
    state, batch = torch.zeros(4, HEADS, WIDTH, SIZE, device=device), packed(LENGTHS, device)
    with pytest.raises(ValueError, match=r"state is torch\.bfloat16\. Expected torch\.float32"):
        delta_rule(*inputs, batch, state.bfloat16())
    with pytest.raises(ValueError, match=r"\[4, 6, 21, 11\]\. Expected \[slots, 6, 11, 21\]"):
        delta_rule(*inputs, batch, state.mT)
    with pytest.raises(ValueError, match="a slot must be contiguous"):
        delta_rule(*inputs, batch, state.mT.contiguous().mT)
    with pytest.raises(ValueError, match="4 groups do not divide 6 heads"):
        delta_rule(*(it.repeat(1, 2, 1) for it in inputs[:2]), *inputs[2:], batch)
