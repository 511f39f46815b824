"""Call an operator again on a row that went wrong, to find what its bits depend on.

A probe's findings are plain data:

    causes     What changes the row's bits besides the row count, as keywords.
    counts     Row count -> a label of the bits that the row gets among that many copies of itself.
    observed   The label of the bits that it got in the real call, and `built_in` the built-in's.
    least      A quantity -> the least value at which the fault shows.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import Kernels
from harnesses.tracing.calls import Call
from harnesses.tracing.hashes import hash_result

# The hashes of the result's rows: for these rows of the input, or for the input as it was given.
Run = Callable[[Tensor | None], Tensor]

REPEATS = 3
LEAST_TOP = 512  # The sweep reaches this many rows, and twice the largest real call,
MOST_ELEMENTS = 2**24  # unless a tensor would then have more elements than this.
MOST_EDGES = 4  # More changes than these are a pattern, which bisection cannot narrow.


def probe_rows(
    run: Run, observed: Tensor, rows: Sequence[int], counts: Sequence[int], width: int
) -> dict[str, Any]:
    """`observed` is the real call's hashes, and `counts` are other row counts worth trying."""
    total, device = len(observed), observed.device
    if any(not torch.equal(run(None), observed) for _ in range(REPEATS)):
        return {"causes": ["repeat"]}
    if not torch.equal(run(torch.arange(total, device=device)), observed):
        return {"causes": ["strides"]}

    @cache
    def bits(row: int, count: int) -> tuple[int, ...]:
        return tuple(run(torch.full((count,), row, device=device)).unique().tolist())

    largest = max([total, *counts])
    top = max(largest, min(max(LEAST_TOP, 2 * largest), MOST_ELEMENTS // width))
    real = {row: (int(observed[row]),) for row in rows}
    # Another order of summation changes only some rows, so follow one that it does change.
    trials = ((row, count) for count in dict.fromkeys([1, *counts, total]) for row in rows)
    row = next((row for row, count in trials if bits(row, count) != real[row]), None)
    if row is None:  # The row counts of this failure change nothing, so no sweep explains it.
        return {}

    grid = {size + more for size in (2**power for power in range(32)) for more in (0, 1)}
    grid |= {total - 1, total, total + 1, top, *counts}
    found = {count: bits(row, count) for count in sorted(grid) if 1 <= count <= top}
    edges = [(low, high) for low, high in pairwise(found) if found[low] != found[high]]
    if len(edges) > MOST_EDGES:  # Small calls may have many kernels. Find where they end.
        edges = [edge for edge in edges if found[top] in (found[edge[0]], found[edge[1]])]
    for low, high in edges if len(edges) <= MOST_EDGES else []:
        while high - low > 1:
            middle = (low + high) // 2
            found[middle] = bits(row, middle)
            low, high = (middle, high) if found[middle] == found[low] else (low, middle)
    causes = ["neighbours"] * (real[row][0] not in found[total])
    causes += ["place"] * any(len(values) > 1 for values in found.values())
    labels = {count: hash(values) for count, values in sorted(found.items())}
    return {"causes": causes, "counts": labels, "observed": hash(found[total]), "row": row}


def probe_kernel(
    call: Call, kernels: Kernels, result: Any, rows: Sequence[int], counts: Sequence[int]
) -> dict[str, Any]:
    def run(index: Tensor | None) -> Tensor:
        return hashes(call if index is None else call.select(index), kernels)

    observed, built_in = hash_result(result, len(call.first)), hashes(call, Kernels())
    widest = max(call.first[0].numel(), result[0].numel() if torch.is_tensor(result) else 1)
    findings = probe_rows(run, observed, rows, counts, widest)
    findings["deviates"] = not torch.equal(observed, built_in)
    findings["built_in"] = hash((int(built_in[findings.get("row", rows[0])]),))
    if call.operator == "rope" and findings["deviates"]:
        findings["least"] = _least_position(call, kernels, rows[0])
    return findings


def _least_position(call: Call, kernels: Kernels, row: int) -> dict[str, int]:
    positions = call.arguments["positions"]
    for x in call.first.float(), call.first:

        def deviates(position: int, x: Tensor = x) -> bool:
            moved = call.having(x=x, positions=torch.full_like(positions, position))
            return not torch.equal(hashes(moved, kernels), hashes(moved, Kernels()))

        if found := least(deviates, 1, int(positions[row])):
            return {"position": found}
    return {}


def hashes(call: Call, kernels: Kernels) -> Tensor:
    return hash_result(call.run(kernels), len(call.first))


def least(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    """Bisect for the least value at which it holds, if it does at `high` and not at `low`.

    Callers try float32 inputs first, whose results show any other order of summation. A kernel
    that refuses them gives None.
    """
    try:
        if high <= low or not holds(high) or holds(low):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if holds(middle) else (middle, high)
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
    return high
