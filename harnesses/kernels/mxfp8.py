"""MXFP8: E4M3 values in blocks of 32 along K, each block with an E8M0 scale.

Nothing here sums, and the one rounding is that to E4M3, so plain torch gives the same bytes on
every device and in every batch. On a GPU, the two steps of a forward pass run in Triton.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from harnesses.kernels.dispatch import backend, check

BLOCK = 32
ALL = slice(None)


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """The E4M3 values of `x[..., K]`, and the scales' bytes [..., K / 32].

    A scale is the least power of two that brings its block within 448. A block of zeros has the
    byte 0. A block that is not finite has the byte 255, and none of its values comes back finite.
    """
    _check(x)
    blocks = x.float().unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    largest = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1)
    # 448 is 1.75 × 2^8, so a mantissa above 1.75 carries into the exponent.
    scales = (((largest + 0x1FFFFF) >> 23) - 8).clamp(min=1)
    inverse = ((254 - scales) << 23).view(torch.float32)
    data = (blocks * inverse[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    scales = scales.masked_fill(largest == 0, 0).masked_fill(largest >= 0x7F800000, 255)
    return data, scales.to(torch.uint8)


def dequantise(data: Tensor, scales: Tensor) -> Tensor:
    """In BF16, which holds exactly whatever a BF16 value was rounded to."""
    factors = (scales.to(torch.int16) << 7).view(torch.bfloat16)
    blocks = data.to(torch.bfloat16).unflatten(-1, (scales.shape[-1], BLOCK))
    return blocks.mul_(factors[..., None]).flatten(-2)


def round_to_mxfp8(x: Tensor) -> Tensor:
    _check(x)
    return backend(x).round_to_mxfp8(x) if x.is_cuda else dequantise(*quantise(x))


def _check(x: Tensor) -> None:
    check("MXFP8: the input", x, x.shape, (torch.bfloat16,))
    if x.shape[-1] % BLOCK:
        raise ValueError(f"MXFP8 needs K in multiples of {BLOCK}, not K={x.shape[-1]}.")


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
        data = torch.zeros(shape, dtype=torch.uint8, device=device)
        return cls(data.view(torch.float8_e4m3fn), _tile(data[..., ::BLOCK]).clone())

    def __getitem__(self, expert: int) -> Self:
        return type(self)(self.data[expert], self.scale[expert])

    def read(self) -> Tensor:
        if self.data.is_cuda:
            return backend(self.data).dequantise(self.data, self.scale)
        return dequantise(self.data, self._scales())

    def write(self, values: Tensor, rows: slice | Tensor = ALL) -> None:
        """Quantise in place, since CUDA graphs hold addresses. Other rows keep their bytes."""
        data, new_scales = quantise(values)
        self.data.view(torch.uint8)[..., rows, :] = data.view(torch.uint8)
        scales = self._scales()
        scales[..., rows, :] = new_scales
        self.scale.copy_(_tile(scales))

    def _scales(self) -> Tensor:
        rows, blocks = self.data.shape[-2], self.data.shape[-1] // BLOCK
        tiles = self.scale.unflatten(-1, (-1, -(-blocks // 4), 32, 4, 4))
        return tiles.transpose(-4, -2).flatten(-2).flatten(-4, -2)[..., :rows, :blocks]


def _tile(scales: Tensor) -> Tensor:
    rows, blocks = scales.shape[-2:]
    padded = pad(scales, (0, -blocks % 4, 0, -rows % 128))
    return padded.unflatten(-2, (-1, 4, 32)).unflatten(-1, (-1, 4)).transpose(-4, -2).flatten(-5)
