"""SGLang's tensor-parallel ranks, as the kernels reach them."""

from torch import Tensor

from harnesses.kernels.partials import Exchange
from harnesses.sglang import compat


class TensorRanks(Exchange):
    """It uses SGLang's own collectives, which a CUDA graph can capture."""

    def __call__(self, tensor: Tensor) -> Tensor:
        return compat.tp_group().all_gather(tensor, dim=0)

    def scatter(self, shares: Tensor) -> Tensor:
        arrived = shares.new_empty(shares.shape)
        compat.all_to_all(arrived, shares.contiguous())
        return arrived


def gather(ranks: int) -> Exchange | None:
    return TensorRanks(compat.tp_group().device_group) if ranks > 1 else None
