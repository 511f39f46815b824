"""The exponential."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.launch import ceil_div, launch

LOG2_E = tl.constexpr(1.4426950408889634)
_BLOCK = 1024


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def accurate_exp(x: tl.tensor) -> tl.tensor:
    """exp within a few ULPs. The error of float32 `tl.exp` grows with |x|, to about 60."""
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        x = tl.where(x < -105.0, -105.0, tl.where(x > 89.0, 89.0, x))
        n = tl.floor(tl.fma(x, LOG2_E, 0.5))
        # ln 2 in two parts, the first so short that its product with n is exact.
        rest = tl.fma(n, 2.12194440e-4, tl.fma(n, -0.693359375, x))
        # Two factors, because 2^n alone can be out of range where the result is not.
        exponent = n.to(tl.int32)
        half = exponent >> 1
        result = tl.exp2(rest * LOG2_E) * _power_of_two(half) * _power_of_two(exponent - half)
    return result


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = accurate_exp(-tl.abs(x))
    near_one = 1.0 + small
    # log(1 + small), corrected for what rounding the sum lost.
    lost = tl.div_rn(small - (near_one - 1.0), near_one)
    return tl.where(x > 0.0, x, 0.0) + (tl.log(near_one) + lost)


@triton.jit
def _exp(out: tl.tensor, x: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    tl.store(out + index, accurate_exp(tl.load(x + index, inside, 0.0)), inside)


def exp(x: torch.Tensor) -> torch.Tensor:
    """Elementwise float32 exp, with subnormal results kept."""
    x = x.contiguous()
    out = torch.empty_like(x)
    launch(_exp, ceil_div(x.numel(), _BLOCK), out, x, x.numel(), _BLOCK)
    return out
