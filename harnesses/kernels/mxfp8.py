"""MXFP8: E4M3 values in blocks of 32 along K, each block with an E8M0 scale.

A scale is the least power of two that brings its block within 448. A block of zeros has the scale
byte 0. A block that is not finite has 255, and none of its values comes back finite. The one
rounding is that to E4M3, to nearest even, so the bytes are the same on every device.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from harnesses.kernels.dispatch import backend, check

BLOCK = 32


def round_to_mxfp8(x: Tensor) -> Tensor:
    """BF16 `x[..., K]` quantised and dequantised. BF16 holds the result exactly."""
    check("round_to_mxfp8: x", x, x.shape, (torch.bfloat16,))
    _check_width(x.shape[-1])
    return backend(x).round_to_mxfp8(x.contiguous())


@dataclass(frozen=True)
class Mxfp8Tensor:
    """A matrix, or one for each expert, in Megatron's canonical layout.

    `data` is E4M3 [..., N, K]. `scale` holds each matrix's scales as one run of bytes: tiles of
    128 rows × 4 blocks, padded with zeros, in which rows that are 32 apart lie side by side.
    """

    data: Tensor
    scale: Tensor

    @classmethod
    def zeros(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        *experts, rows, width = shape
        _check_width(width)
        tiles = -(-rows // 128) * -(-width // (4 * BLOCK))
        data = torch.zeros(shape, dtype=torch.uint8, device=device)
        return cls(data.view(torch.float8_e4m3fn), data.new_zeros((*experts, tiles * 512)))

    def __getitem__(self, expert: int) -> Self:
        return type(self)(self.data[expert], self.scale[expert])

    def read(self) -> Tensor:
        return backend(self.data).dequantise(self.data, self.scale)

    def write(self, values: Tensor, rows: Tensor | None = None) -> None:
        """Quantise in place, since CUDA graphs hold addresses. `rows` picks some of one matrix."""
        shape = self.data.shape if rows is None else (len(rows), *self.data.shape[1:])
        check("MXFP8: values", values, shape, (torch.bfloat16,), beside=self.data)
        check("MXFP8: rows", rows, shape[:-1], (torch.int64,), beside=self.data)
        places = None if rows is None else rows.contiguous()
        backend(values).quantise(self.data, self.scale, values.contiguous(), places)


def _check_width(width: int) -> None:
    if width % BLOCK:
        raise ValueError(f"MXFP8 needs K in multiples of {BLOCK}, not K={width}.")
