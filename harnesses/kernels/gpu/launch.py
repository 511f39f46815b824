"""Starting a kernel, and the integer arithmetic of its grid."""

from typing import Any, NamedTuple

import torch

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


# Triton's own two helpers cost microseconds a call on the host.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
