"""Notice floating-point reductions that PyTorch runs outside the invariant kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harnesses.kernels import Kernels

# ATen operators whose bits depend on an order of summation that PyTorch is free to choose.
ORDER_DEPENDENT = frozenset(
    """
    addbmm addmm addmv baddbmm bmm convolution cumprod cumsum dot einsum fused_rms_norm grouped_mm
    index_add layer_norm linalg_vector_norm linear log_softmax logsumexp matmul mean mm mv
    native_batch_norm native_group_norm native_layer_norm norm prod rms_norm safe_softmax
    scaled_grouped_mm scaled_mm scatter_add scatter_reduce softmax std std_mean sum var var_mean
    """.split()  # noqa: SIM905
)


class ReductionWatch(TorchDispatchMode):
    """While it is entered, collects the names of such reductions in `found`."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.found: set[str] = set()
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Entering the watch does nothing meanwhile: a replay is no part of the run."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __enter__(self) -> Any:
        return self if self._paused else super().__enter__()

    def __exit__(self, *error: Any) -> None:
        if not self._paused:
            super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.kernels.inside:
            name = func.overloadpacket.__name__.strip("_")
            reduces = name in ORDER_DEPENDENT or name.startswith("scaled_dot_product")
            if reduces and any(torch.is_tensor(arg) and arg.is_floating_point() for arg in args):
                self.found.add(f"aten.{name}")
        return func(*args, **(kwargs or {}))
