"""Ask an operator whose rows are independent for the same rows, in other ways."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import Kernels
from harnesses.tracing.calls import Call
from harnesses.tracing.hashes import tensors

EVERY_COUNT = 320
FEWEST = 33  # The powers of two up to here, and their successors, are tried at any cost.
MOST = 4097
SAMPLE = 333  # Rows for the checks that do not vary their number.


@dataclass(frozen=True)
class Trial:
    check: str
    equal: bool
    value: int | None = None  # What was varied, such as the row count.


def row_counts(affordable: int) -> list[int]:
    """Powers of two and their successors, and then every small count, within a total of rows."""
    grid = sorted({2**power + more for power in range(MOST.bit_length()) for more in (0, 1)})
    counts: set[int] = set()
    for stage, cost in (grid, 3), (range(1, EVERY_COUNT + 1), 1):
        for count in (count for count in stage if count not in counts):
            if cost * count > affordable and not (count <= FEWEST and stage is grid):
                break
            counts.add(count)
            affordable -= count
    return sorted(counts)


def row_trials(call: Call, kernels: Kernels, whole: Any, counts: list[int]) -> Iterator[Trial]:
    random, total = torch.Generator().manual_seed(0), len(call.first)

    def some(count: int) -> Tensor:
        return torch.randperm(total, generator=random)[:count].sort().values.to(call.first.device)

    for count in counts:
        # A few rows may agree by luck, so small calls are made on several sets of them.
        indices = [some(count) for _ in range(max(1, 16 // count))]
        equal = all(same(call.select(index).run(kernels), whole, index) for index in indices)
        yield Trial("row counts", equal, count)

    call = call.select(some(SAMPLE))
    usual, every = call.run(kernels), torch.arange(len(call.first), device=call.first.device)
    shifted = (every - 1).clamp(min=0)
    yield Trial("positions", same(call.select(shifted).run(kernels), usual, shifted))
    yield Trial("strides", same(strided(call).run(kernels), usual))
    poisoned = call.first.clone()
    poisoned[1::3] = torch.nan
    beside = call.having(**{call.record.rows[0]: poisoned}).run(kernels)
    yield Trial("neighbours", same([part[::3] for part in tensors(beside)], usual, every[::3]))
    if call.operator == "linear":  # Engines fuse and shard these weights in different ways.
        half = len(weight := call.arguments["weight"]) // 2
        yield Trial(
            "columns", same(call.having(weight=weight[half:]).run(kernels), usual[:, half:])
        )


def strided(call: Call) -> Call:
    """With each input as a part of wider rows, as when a fused result is split."""
    views = {}
    for name in call.record.rows:
        value = call.arguments.get(name)
        if value is not None and value.dim() > 1 and value.is_floating_point():
            width = value[0].numel()
            wide = value.new_full((len(value), 2 * width + 8), torch.nan)
            views[name] = wide[:, width : 2 * width].view(value.shape).copy_(value)
    return call.having(**views)


def same(result: Any, expected: Any, index: Tensor | None = None) -> bool:
    """Whether a result has the bits of these rows of another."""
    return all(
        first.dtype == second.dtype
        and torch.equal(_bytes(first), _bytes(second if index is None else second[index]))
        for first, second in zip(tensors(result), tensors(expected), strict=True)
    )


def _bytes(value: Tensor) -> Tensor:
    return value.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
