"""vLLM's tensor-parallel ranks, as the kernels reach them."""

from functools import partial
from typing import Any

from vllm.distributed import get_tp_group


def gather(ranks: int) -> Any:
    return partial(get_tp_group().all_gather, dim=0) if ranks > 1 else None
