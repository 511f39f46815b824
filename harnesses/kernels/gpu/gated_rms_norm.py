"""The gated, grouped norm that follows a Mamba scan."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.exp import accurate_exp
from harnesses.kernels.gpu.launch import launch, next_power_of_two
from harnesses.kernels.gpu.tree import tree_sum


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
) -> None:
    row = (tl.program_id(0) // GROUPS).to(tl.int64)
    index = tl.arange(0, BLOCK)[None, :]
    column, inside = tl.program_id(0) % GROUPS * WIDTH + index, index < WIDTH
    gates = tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    values = tl.div_rn(gates, 1.0 + accurate_exp(-gates)) * values
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    mean = tl.div_rn(tree_sum(values * values), WIDTH * 1.0)
    inverse = tl.div_rn(1.0, tl.sqrt_rn(mean + eps))
    tl.store(out + row * (GROUPS * WIDTH) + column, values * inverse * gain, inside)


def gated_rms_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float, groups: int
) -> torch.Tensor:
    """One program for each group of each row, with squares summed over a fixed tree."""
    rows, width = x.shape[0], x.shape[1] // groups
    out = x.new_empty(x.shape)
    launch(
        _gated_rms_norm,
        rows * groups,
        *(out, x, gate, weight, x.stride(0), gate.stride(0), float(eps)),
        *(groups, width, next_power_of_two(width)),
    )
    return out
