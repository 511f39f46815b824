"""Starting a kernel, and the integer arithmetic of its grid."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MULTIPROCESSORS = 132  # of an H100 or H200


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def launch(kernel: Any, programs: int, out: torch.Tensor, *args: Any, **options: Any) -> None:
    """Run `kernel(out, *args)` on the device of `out`, rounding each product and sum as written."""
    if out.numel() and programs:
        with torch.cuda.device_of(out):
            kernel[(programs,)](out, *args, enable_fp_fusion=False, **options)


@functools.cache
def starts_early(device: torch.device) -> bool:
    """Whether a kernel can be set up while the one before it runs, which saves a microsecond."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch_early(kernel: Any, programs: int, out: torch.Tensor, *args: Any, **options: Any) -> None:
    """`launch`, for a kernel that passes its last argument to `await_inputs` before all else."""
    early = starts_early(out.device)
    launch(kernel, programs, out, *args, early, launch_pdl=early, **options)


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Wait until the kernel before has finished. Only then may the next one be set up."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


# Triton's own two helpers cost microseconds a call on the host.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
