"""vLLM's groups of ranks."""

from typing import Any

from harnesses.vllm.compat.seams import require


def nccl_of(group: Any) -> Any:
    """Its own NCCL communicator, or None where its collectives are PyTorch's."""
    nccl = getattr(group.device_communicator, "pynccl_comm", None)
    if nccl is None or nccl.disabled:
        return None
    require(nccl, "group_start", "send", "recv", "group_end")
    return nccl
