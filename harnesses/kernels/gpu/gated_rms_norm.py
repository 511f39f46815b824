"""The gated, grouped norm that follows a scan."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.exp import accurate_exp
from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.tree import tree_sum

_VALUES = 512  # That fill a program.
_BACKWARD_ROWS = 32  # For one program, which sums their shares of the weight's gradient.


@triton.jit
def _gated_rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOGETHER: tl.constexpr,
    AFTER: tl.constexpr,
) -> None:
    across = tl.cdiv(GROUPS, TOGETHER)
    row = (tl.program_id(0) // across).to(tl.int64)
    group = tl.program_id(0) % across * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    index = tl.arange(0, BLOCK)[None, :]
    column, inside = group * WIDTH + index, index < WIDTH
    if GROUPS % TOGETHER:
        inside &= group < GROUPS
    gates = tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    gates = tl.div_rn(gates, 1.0 + accurate_exp(-gates))
    values = values if AFTER else gates * values
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    mean = tl.div_rn(tree_sum(values * values), WIDTH * 1.0)
    normed = values * tl.div_rn(1.0, tl.sqrt_rn(mean + eps)) * gain
    tl.store(out + row * (GROUPS * WIDTH) + column, gates * normed if AFTER else normed, inside)


def gated_rms_norm(
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    groups: int,
    gate_after: bool = False,
) -> torch.Tensor:
    """One program for a row's group, or a few narrow ones. Squares are summed over a fixed tree."""
    rows, width = x.shape[0], x.shape[1] // groups
    out, block = x.new_empty(x.shape), next_power_of_two(width)
    together = ceil_div(_VALUES, block)
    launch(
        _gated_rms_norm,
        rows * ceil_div(groups, together),
        *(out, x, gate, weight, x.stride(0), gate.stride(0), float(eps)),
        *(groups, width, block, together, bool(gate_after)),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated_rms_norm_backward(
    grad_x: tl.tensor,
    grad_gate: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AFTER: tl.constexpr,
) -> None:
    block, index = (tl.program_id(0) // GROUPS).to(tl.int64), tl.arange(0, BLOCK)
    column, inside = tl.program_id(0) % GROUPS * WIDTH + index, index < WIDTH
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    of_gain = tl.zeros((BLOCK,), tl.float32)
    for row in range(block * ROWS, tl.minimum(block * ROWS + ROWS, rows)):
        place = row * (GROUPS * WIDTH) + column
        gates = tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32)
        values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
        given = tl.load(grad + place, inside, 0.0).to(tl.float32)
        sigmoid = 1.0 / (1.0 + accurate_exp(-gates))
        slope = sigmoid * (1.0 + gates * (1.0 - sigmoid))
        gated = values if AFTER else gates * sigmoid * values
        inverse = tl.rsqrt(tl.sum(gated * gated) / WIDTH + eps)
        of_scaled = given * gates * sigmoid if AFTER else given
        normed, of_normed = gated * inverse, of_scaled * gain
        of_gated = (of_normed - normed * (tl.sum(of_normed * normed) / WIDTH)) * inverse
        of_gain += of_scaled * normed
        tl.store(grad_x + place, of_gated if AFTER else of_gated * gates * sigmoid, inside)
        of_silu = given * normed * gain if AFTER else of_gated * values
        tl.store(grad_gate + place, of_silu * slope, inside)
    tl.store(sums + block * (GROUPS * WIDTH) + column, of_gain, inside)


def gated_rms_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    groups: int,
    gate_after: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    blocks, width = ceil_div(len(x), _BACKWARD_ROWS), x.shape[1] // groups
    grad_x, grad_gate = x.new_empty(x.shape), x.new_empty(x.shape)
    sums = x.new_empty((blocks, x.shape[1]), dtype=torch.float32)
    launch(
        _gated_rms_norm_backward,
        blocks * groups,
        *(grad_x, grad_gate, sums, grad.contiguous(), x, gate, weight, len(x)),
        *(x.stride(0), gate.stride(0), float(eps), groups, width, next_power_of_two(width)),
        *(_BACKWARD_ROWS, bool(gate_after)),
        num_warps=1 if gate_after and width <= 128 else 4,
    )
    return grad_x, grad_gate, sums.sum(0)
