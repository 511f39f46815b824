"""Megatron's process groups for a layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.inference.shards import build_inference_pg_collection
from megatron.core.process_groups_config import ProcessGroupCollection

from certify.protocol import Setup
from harnesses.common.distributed import PATIENCE


def make_groups(setup: Setup) -> Any:
    """The first layout in a process is Megatron's global one. A second has groups of its own."""
    layout = setup.side.layout
    sizes = layout.tp, layout.pp, 1, layout.ep, layout.etp
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            distributed_timeout_minutes=int(PATIENCE.total_seconds()) // 60,
        )
    first = ProcessGroupCollection.use_mpu_process_groups()
    if sizes == tuple(it.size() for it in (first.tp, first.pp, first.cp, first.ep, first.expt_tp)):
        return first
    return build_inference_pg_collection(setup.rank.count, *sizes)


def gather(group: Any, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """Every rank's tensor, joined in rank order."""
    if group.size() == 1:
        return tensor
    parts = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts, dim)


def gatherer(group: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """The `gather` argument of a row-parallel kernel."""
    return partial(gather, group) if group.size() > 1 else None


def rotated(items: Any, groups: Any) -> list[Any]:
    """Each data-parallel rank runs everything, in an order of its own."""
    shift = groups.dp.rank() % len(items)
    return [*items[shift:], *items[:shift]]
