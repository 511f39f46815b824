"""Which part of which sequence a program of a long scan takes.

An SM holds two programs, and each then runs at about half its speed. In a large grid neighbours
share one, so a prefill beside a few decodes would leave half of the SMs idle. Instead, an SM's
first program takes the longest work that is left, and all others take the shortest.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import smid

_COUNTERS = gl.constexpr(256)  # One for each SM. If some shared one, only speed would suffer.


def queue(offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sequences from the longest on, and the counters that `claim` needs."""
    return offsets.diff().argsort(descending=True), offsets.new_zeros(_COUNTERS.value + 2)


@gluon.jit
def claim(queue: tl.tuple, PARTS: gl.constexpr) -> tl.tuple:
    """A sequence and one of its parts, which no other program gets. The grid has one for each."""
    order, counters = queue
    late = gl.atomic_add(counters + smid() % _COUNTERS, 1, sem="relaxed") > 0
    taken = gl.atomic_add(counters + _COUNTERS + late.to(gl.int32), 1, sem="relaxed")
    item = gl.where(late, gl.num_programs(0) - 1 - taken, taken)
    return gl.load(order + item // PARTS).to(gl.int32), item % PARTS
