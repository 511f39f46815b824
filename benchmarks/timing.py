"""Time rival calls in turn, on a GPU as replays of CUDA graphs."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

Call = Callable[[], object]
ROUNDS = 9


def race(rivals: Mapping[str, Sequence[Call]], cuda: bool) -> dict[str, NDArray[np.float64]]:
    """Each rival's seconds a call, in each round. Its calls differ in their weights alone."""
    clocks = {name: (_graph if cuda else _loop)(calls) for name, calls in rivals.items()}
    rounds = np.array([[clock() for clock in clocks.values()] for _ in range(1 + ROUNDS)])
    return dict(zip(clocks, rounds[1:].T, strict=True))


def _loop(calls: Sequence[Call]) -> Callable[[], float]:
    def clock() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    return clock


def _graph(calls: Sequence[Call]) -> Callable[[], float]:
    calls[0]()  # Compiles.
    # torch.cuda.graph would collect garbage, which takes longer than the whole race.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()

    def clock() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the host queues the timed one.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / len(calls)

    return clock


def ceilings(device: torch.device) -> tuple[float, float]:
    """The bytes a second of a large copy, and the operations a second of a large product."""
    cuda = device.type == "cuda"
    # PyTorch's float32 product is its fastest on a CPU.
    size, dtype = (8192, torch.bfloat16) if cuda else (1024, torch.float32)
    square = torch.randn(size, size, dtype=dtype, device=device)
    source, target = torch.randn(2, 2**28 if cuda else 2**25, device=device)
    # In a CUDA graph, a plain copy reaches only two thirds of the bandwidth.
    copy = partial(torch.neg, source, out=target)
    calls = {"copy": [copy], "product": [lambda: square @ square.T]}
    times = race(calls, cuda)
    return 2 * source.nbytes / times["copy"].min(), 2 * size**3 / times["product"].min()
