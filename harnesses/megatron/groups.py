"""Megatron's process groups for a layout."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from certify.protocol import Setup
from harnesses.common.distributed import PATIENCE
from harnesses.kernels.collectives import gathered
from harnesses.kernels.partials import Exchange


def make_groups(setup: Setup) -> Any:
    """The first layout in a process is Megatron's global one. A second has groups of its own."""
    layout = setup.side.layout
    sizes = layout.tp, layout.pp, layout.cp, layout.ep, layout.etp
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            distributed_timeout_minutes=int(PATIENCE.total_seconds()) // 60,
        )
    first = ProcessGroupCollection.use_mpu_process_groups()
    if sizes == tuple(it.size() for it in (first.tp, first.pp, first.cp, first.ep, first.expt_tp)):
        return first
    from megatron.core.inference.shards import build_inference_pg_collection

    return build_inference_pg_collection(setup.rank.count, *sizes)


def gather(group: Any, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """Every rank's tensor, joined in rank order."""
    return tensor if group.size() == 1 else gathered(tensor, group, dim)


def gatherer(group: Any) -> Exchange | None:
    """The `gather` argument of a row-parallel kernel."""
    return Exchange(group) if group.size() > 1 else None
