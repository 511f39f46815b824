"""Rotary position embedding."""

from collections.abc import Callable

import torch
from torch import Tensor

from harnesses.kernels import cpu
from harnesses.kernels.dispatch import INDICES, backend, check, unit_stride
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.record import Arguments, Draws, Operator


def rope(x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
    """Rotates the halves (a, b) of each head of `x[rows, heads, D]` by its row's position.

    `table[length, D]` is float32, cosines then sines, and gets no gradient. The result is
    (a cos − b sin, b cos + a sin): each product and each sum is rounded to float32, with no fused
    multiply-add, and then once to the dtype.

    A narrower table rotates that many of each head's first values, and leaves the rest as they are.
    """
    if (x.dim(), table.dim()) == (3, 2) and 0 < (width := table.shape[1]) < x.shape[2]:
        return torch.cat([rope(x[..., :width], positions, table), x[..., width:]], -1)
    check_rope(x, positions, table)
    operands = unit_stride(x), unit_stride(positions), unit_stride(table)
    return differentiable(backend(x).rope, _backward, *operands)


def check_rope(x: Tensor, positions: Tensor, table: Tensor) -> None:
    check("rope: x", x, ("rows", "heads", "D"))
    check("rope: positions", positions, x.shape[:1], INDICES, beside=x)
    check("rope: table", table, ("length", x.shape[2]), (torch.float32,), beside=x)
    if x.shape[2] % 2:
        raise ValueError(f"rope: the head size {x.shape[2]} is odd. Use an even one.")


def rope_table(frequencies: Tensor, length: int, scale: float = 1.0) -> Tensor:
    """The table for `rope`, on the CPU, with the same bits on every machine.

    An angle is the float32 product of a position and one of `frequencies[D / 2]`. Its cosine and
    sine are computed in float64 without libm, multiplied by `scale`, and rounded to float32.
    """
    check("rope_table: frequencies", frequencies, ("D / 2",), (torch.float32,))
    if length < 0:
        raise ValueError(f"rope_table: length={length} is negative.")
    frequencies = frequencies.detach().cpu().contiguous()
    if not (frequencies.abs() * length < 2.0**40).all():
        raise ValueError("rope_table: every angle must be finite and below 2^40.")
    return cpu.rope_table(frequencies, length, scale)


def _backward(grad: Tensor, x: Tensor, positions: Tensor, table: Tensor) -> tuple[Tensor]:
    if grad.is_cuda:
        return (backend(grad).rope(unit_stride(grad), positions, table, reverse=True),)
    cos, sin = table[positions].unsqueeze(1).chunk(2, -1)
    a, b = grad.chunk(2, -1)
    return (torch.cat([a * cos + b * sin, b * cos - a * sin], -1),)


def _reference(x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
    cos, sin = table[positions].to(x.dtype)[:, None].chunk(2, -1)
    a, b = x[..., : table.shape[1]].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., table.shape[1] :]], -1)


def _sample(
    draw: Draws, rows: int, heads: int, table_on: Callable[..., Tensor], size: int
) -> Arguments:
    table = table_on(draw.device)
    x = draw.normal(rows, heads, size)
    return {"x": x, "positions": draw.integers(len(table), rows), "table": table}


OPERATOR = Operator(rope, ("x", "positions"), _reference, _sample)
