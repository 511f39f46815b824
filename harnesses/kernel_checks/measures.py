"""An operator's error against float64, and its time, each beside plain PyTorch's."""

import time
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import Kernels
from harnesses.kernels.stack import RECORDS
from harnesses.tracing.calls import Call

ERROR_FACTOR = 2  # An operator may err this much more than PyTorch at the same dtype,
ERROR_FLOOR = 1e-5  # and by this much in any case, which a float32 sum in a fixed order needs.
ROUNDS = 3
PLAIN = Kernels({name: record.reference for name, record in RECORDS.items()})


def errors(call: Call, kernels: Kernels) -> dict[str, float | None]:
    """The largest relative error of any row. None is not finite."""
    wide = {
        name: value.double()
        for name, value in call.arguments.items()
        if torch.is_tensor(value) and value.is_floating_point() and name not in call.record.stacked
    }
    exact = _values(call, call.having(**wide).run(PLAIN))
    sizes = exact.norm(dim=1).clamp(min=1e-30)
    if exact.shape[1] == 1 and call.operator == "linear":  # A lone sum may happen to be near zero.
        sizes = sizes.clamp(min=sizes.mean())

    def error(by: Kernels) -> float:
        distances = (_values(call, call.run(by)) - exact).norm(dim=1)
        return float((distances / sizes).max())

    own, plain = error(kernels), error(PLAIN)
    limit = ERROR_FACTOR * plain + ERROR_FLOOR
    return {"error": own if own < torch.inf else None, "pytorch_error": plain, "limit": limit}


def _values(call: Call, result: Any) -> Tensor:
    if call.operator == "route":
        probs, ids = result
        dense = probs.new_zeros((len(probs), len(call.arguments["weight"])))
        result = dense.scatter(1, ids.long(), probs)
    return result.double().reshape(len(result), -1)


def times(call: Call, kernels: Kernels) -> dict[str, float]:
    own, plain = _seconds(call, kernels), _seconds(call, PLAIN)
    return {"rows": len(call.first), "seconds": own, "pytorch_seconds": plain}


def _seconds(call: Call, kernels: Kernels) -> float:
    """Of an eager call, launch included: the best of a few rounds, of which the first warms up."""
    cuda, rounds = call.first.is_cuda, []
    calls = 10 if cuda and not call.record.loops else 1
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            call.run(kernels)
        if cuda:
            torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / calls)
    return min(rounds)
