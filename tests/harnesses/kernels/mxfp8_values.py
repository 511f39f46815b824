"""Inputs that reach MXFP8's corners."""

import torch

from harnesses.kernels.mxfp8 import Mxfp8Tensor


def every_bf16():
    """Each finite value in blocks of its neighbours, and again in blocks led by a larger one."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(-1, 32)
    values = values[values.isfinite().all(1) & (values.abs().amax(1) < 2.0**127)]
    led = values.clone()
    led[:, 0] = (led[:, 1].float() * 2.0 ** (torch.arange(len(led)) % 21)).clamp(-1e38, 1e38)
    return torch.cat([values, led])


def spread(*shape):
    """Values over many binades, with blocks of zeros, and blocks that end at or just past 448."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator).view(-1, 32)
    x *= 2.0 ** torch.randint(-12, 1, x.shape, generator=generator)
    x[1::7], x[2::7, 3], x[3::7, 5] = 0, 448, -450
    x *= 2.0 ** torch.randint(-40, 40, (len(x), 1), generator=generator)
    return x.view(shape).bfloat16()


def stored(values):
    tensor = Mxfp8Tensor.zeros(values.shape, values.device)
    tensor.write(values)
    return tensor
