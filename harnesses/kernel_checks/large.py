"""Calls so large that a kernel may switch its algorithm, or its 32-bit offsets may wrap."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from harnesses.kernel_checks import rows
from harnesses.kernels import AttentionBatch, Kernels, StateBatch
from harnesses.tracing.calls import Call
from harnesses.tracing.hashes import tensors

SIZES = 2**25, 2**31  # In values. The first is 64 MiB of BF16.
MOST_ROWS = 2**22  # No pass of a real job has more.
COMPARED = 512  # Rows at the end, and as many from all over.


def row_width(call: Call, whole: Any) -> int:
    """The values in a row of its widest argument or result."""
    given = [call.arguments.get(name) for name in call.record.rows]
    return max(each[0].numel() for each in tensors([*given, *tensors(whole)]))


def rows_past(values: int, width: int) -> int:
    return values // width + COMPARED


def repeats_its_bits(call: Call, kernels: Kernels, whole: Any, count: int) -> bool | None:
    """Whether `count` copies of the call's rows get their bits. None if they do not fit."""
    try:
        with _within_memory(call.first.device):
            large, index = _copies(call, count)
            result = large.run(kernels)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error).partition("\n")[0]:
            raise
        return None
    every = torch.arange(len(index), device=index.device)
    some = torch.cat([every[:: max(1, len(every) // COMPARED)], every[-COMPARED:]])
    return rows.same([part[some] for part in tensors(result)], whole, index[some])


def _copies(call: Call, count: int) -> tuple[Call, torch.Tensor]:
    """The large call, and which of the small one's rows each of its own is."""
    device, random = call.first.device, torch.Generator().manual_seed(0)
    if not call.record.sequential:
        index = torch.randint(len(call.first), (count,), generator=random).to(device)
        index = index.sort().values if "offsets" in call.arguments else index
        return call.select(index), index
    batch = call.arguments["batch"]
    attends = call.operator == "attention"
    length = int((batch.query_offsets if attends else batch.offsets)[1])  # Of its first sequence.
    offsets = torch.arange(0, count + length, length, dtype=torch.int32, device=device)
    index = torch.arange(int(offsets[-1]), device=device) % length
    if not attends:
        return call.select(index).having(batch=StateBatch(offsets)), index
    copied = {name: call.arguments[name][index] for name in "qkv"}
    batch = AttentionBatch(offsets, offsets.diff(), length, key_offsets=offsets)
    return call.having(**copied, batch=batch), index


@contextmanager
def _within_memory(device: torch.device) -> Iterator[None]:
    """Have an allocation on the host fail, where the kernel would kill the process."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if device.type == "cpu" and before[0] == resource.RLIM_INFINITY:
        room = psutil.Process().memory_info().vms + psutil.virtual_memory().available * 3 // 4
        resource.setrlimit(resource.RLIMIT_AS, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
