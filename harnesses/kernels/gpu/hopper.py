"""What the warp-specialised kernels share. They are in Gluon, Triton with explicit layouts.

Their warps hand buffers to each other in rings. Each turn takes the ring's next buffer, and
completes one phase of that buffer's barrier.
"""

import functools

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


def on_hopper(x: torch.Tensor) -> bool:
    return x.is_cuda and _capability(x.device)[0] == 9


_capability = functools.cache(torch.cuda.get_device_capability)


@gluon.constexpr_function
def mma(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    ring = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.index(stage), ARRIVALS)
    return ring


@gluon.jit
def at(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.index((turn % ring.shape[0]).to(gl.int32))


@gluon.jit
def signal(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    """One arrival, once all warps of this partition have come here."""
    tl.debug_barrier()
    mbarrier.arrive(at(ring, turn))


@gluon.jit
def wait(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    mbarrier.wait(at(ring, turn), turn // ring.shape[0] & 1)


@gluon.jit
def wait_for_reuse(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    """Waits for the buffer's previous turn, if it had one."""
    mbarrier.wait(at(ring, turn), turn // ring.shape[0] & 1 ^ 1)
