"""Call an operator again on a row that went wrong, to find what its bits depend on.

A probe's findings are plain data:

    causes     What changes the row's bits besides the row count, as keywords.
    counts     Row count -> a label of the bits that the row gets among that many copies of itself.
    observed   The label of the bits that it got in the real call, and `built_in` the built-in's.
    other      The label at the row count of the pass that gave the row other bits.
    real       The labels of the real call's own rows, which the other side's probe may meet.
    spans      A quantity -> the least and the greatest value (or None) at which the fault shows.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import Kernels
from harnesses.tracing.calls import Call
from harnesses.tracing.hashes import hash_result

# The hashes of the result's rows: for these rows of the input, or for the input as it was given.
Run = Callable[[Tensor | None], Tensor]
Span = tuple[int, int | None]

REPEATS = 3
LEAST_TOP = 512  # The sweep reaches this many rows, and twice the largest real call,
MOST_ELEMENTS = 2**24  # unless a tensor would then have more elements than this.
PERIOD = 16  # So many adjacent values are tried on each side of where a range starts.
MOST_EDGES = 4  # More changes than these are a pattern, which bisection cannot narrow.


def probe_rows(
    run: Run, observed: Tensor, rows: Sequence[int], counts: Sequence[int], width: int
) -> dict[str, Any]:
    """`observed` is the real call's hashes, and `counts` are other row counts worth trying."""
    total, device = len(observed), observed.device
    if any(not torch.equal(run(None), observed) for _ in range(REPEATS)):
        return {"causes": ["repeat"]}
    copy = torch.arange(total, device=device)
    if not torch.equal(copied := run(copy), observed):
        return {"causes": ["strides" if torch.equal(run(copy), copied) else "repeat"]}

    def measure(row: int, count: int) -> tuple[int, ...]:
        return tuple(run(torch.full((count,), row, device=device)).unique().tolist())

    bits = cache(measure)
    largest = max([total, *counts])
    top = max(largest, min(max(LEAST_TOP, 2 * largest), MOST_ELEMENTS // width))
    real = {row: (int(observed[row]),) for row in rows}
    findings: dict[str, Any] = {"real": [hash(each) for each in real.values()]}
    # Another order of summation changes only some rows, so follow one that it does change.
    trials = ((row, count) for count in dict.fromkeys([*counts, total, 1]) for row in rows)
    row = next((row for row, count in trials if bits(row, count) != real[row]), None)
    if row is None:  # The row counts of this failure change nothing, so no sweep explains it.
        return findings

    found = sweep(partial(bits, row), [total, *counts], top)
    # A call that strays now and then would pass for an edge.
    if any(measure(row, n) != found[n] for n in sorted({total, *chain(*changes(found))})):
        return {"causes": ["repeat"]}
    causes = ["neighbours"] * (real[row][0] not in found[total])
    causes += ["place"] * any(len(values) > 1 for values in found.values())
    labels = {count: hash(values) for count, values in found.items()}
    other = labels[[total, *counts][-1]]
    findings |= {"causes": causes, "counts": labels, "row": row}
    return findings | {"observed": labels[total], "other": other}


def sweep(bits: Callable[[int], Any], counts: Sequence[int], top: int) -> dict[int, Any]:
    """A row's bits by row count, around the first of `counts` and wherever they change."""
    grid = {size + more for size in (2**power for power in range(32)) for more in (0, 1)}
    grid |= {counts[0] - 1, counts[0] + 1, top, *counts}
    found = {count: bits(count) for count in sorted(grid) if 1 <= count <= top}
    edges = changes(found)
    if len(edges) > MOST_EDGES:  # Small calls may have many kernels. Find where they end.
        edges = [edge for edge in edges if found[top] in (found[edge[0]], found[edge[1]])]
    for low, high in edges if len(edges) <= MOST_EDGES else []:
        while high - low > 1:
            middle = (low + high) // 2
            found[middle] = bits(middle)
            low, high = (middle, high) if found[middle] == found[low] else (low, middle)
        # The bisection may have met one exception, such as a multiple of the tile size.
        found |= {n: bits(n) for n in (low - 1, high + 1) if 1 <= n <= top and n not in found}
    return dict(sorted(found.items()))


def changes(found: dict[int, Any]) -> list[tuple[int, int]]:
    return [(low, high) for low, high in pairwise(found) if found[low] != found[high]]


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
        findings["spans"] = _positions(call, kernels, rows[0])
    return findings


def _positions(call: Call, kernels: Kernels, row: int) -> dict[str, Span]:
    positions = call.arguments["positions"]
    for x in call.first.float(), call.first:

        def deviates(position: int, x: Tensor = x) -> bool:
            moved = call.having(x=x, positions=torch.full_like(positions, position))
            return not torch.equal(hashes(moved, kernels), hashes(moved, Kernels()))

        if found := span(deviates, 1, int(positions[row]), len(call.arguments["table"]) - 1):
            return {"position": found}
    return {}


def hashes(call: Call, kernels: Kernels) -> Tensor:
    return hash_result(call.run(kernels), len(call.first))


def span(holds: Callable[[int], bool], low: int, real: int, top: int) -> Span | None:
    """The one unbroken range, above `low` and around the `real` value, in which it holds.

    It is tried at growing distances from where it starts, so a period or a coincidence gives None.
    Callers try float32 inputs first, whose results show any other order of summation. A kernel
    that refuses them gives None.
    """
    holds = cache(holds)

    def edge(low: int, high: int) -> int:
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if holds(middle) == holds(low) else (low, middle)
        return high

    try:
        if real <= low or not holds(real) or holds(low):
            return None
        first = edge(low, real)
        steps = [*range(PERIOD), *(2**n + more for n in range(top.bit_length()) for more in (0, 1))]
        tried = {low, real, top, *(first + sign * n for n in steps for sign in (-1, 1))}
        edges = changes({n: holds(n) for n in sorted(tried) if low <= n <= top})
        if len(edges) == 1:
            return first, None
        after = edge(*edges[1])
        return (first, after - 1) if len(edges) == 2 and not holds(min(after + 1, top)) else None
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
