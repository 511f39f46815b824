"""vLLM's tensor-parallel ranks, as the kernels reach them."""

from torch import Tensor
from vllm.distributed import get_tp_group

from harnesses.kernels.partials import Exchange
from harnesses.vllm import compat


class TensorRanks(Exchange):
    """It uses vLLM's own NCCL communicator, so that a graph holds no second one."""

    def __call__(self, tensor: Tensor) -> Tensor:
        return get_tp_group().all_gather(tensor, dim=0)

    def scatter(self, shares: Tensor) -> Tensor:
        if (nccl := compat.nccl_of(get_tp_group())) is None:
            return super().scatter(shares)
        shares, arrived = shares.contiguous(), shares.new_empty(shares.shape)
        nccl.group_start()
        for rank in range(len(shares)):
            nccl.send(shares[rank], rank)
            nccl.recv(arrived[rank], rank)
        nccl.group_end()
        return arrived


def gather(ranks: int) -> Exchange | None:
    return TensorRanks(get_tp_group().device_group) if ranks > 1 else None
