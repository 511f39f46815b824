"""The values of `synthetic_tensor` in one pass over the memory, where PyTorch makes thirteen."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.launch import ceil_div, launch

_BLOCK = 2048


@triton.jit(do_not_specialize=["first_key", "second_key"])
def _fill(
    values: tl.tensor,
    count: tl.tensor,
    first_key: tl.int64,
    second_key: tl.int64,
    step: tl.tensor,
    mean: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    state = index.to(tl.uint32)
    state = (state ^ (state >> 15) ^ first_key.to(tl.uint32)) * 0x21F0AAAD
    state = (state ^ (state >> 15) ^ second_key.to(tl.uint32)) * 0x735A2D97
    uniform = (state >> 16).to(tl.float32) - 32767.5
    tl.store(values + index, uniform * step + mean, index < count)


def fill(values: torch.Tensor, keys: tuple[int, int], step: float, mean: float) -> None:
    launch(_fill, ceil_div(len(values), _BLOCK), values, len(values), *keys, step, mean, _BLOCK)
