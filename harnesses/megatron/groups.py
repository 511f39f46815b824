"""Megatron's process groups for a layout, and whether the layout divides the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.inference.shards import build_inference_pg_collection
from megatron.core.process_groups_config import ProcessGroupCollection

from certify.protocol import Setup, UsageError
from harnesses.distributed import PATIENCE
from harnesses.models.architecture import expert_count


def check_layout(setup: Setup, architecture: Any) -> None:
    layout, key = setup.side.layout, f"{setup.role}.layout"
    heads, kv_heads = architecture.num_attention_heads, architecture.num_key_value_heads
    experts, width = expert_count(architecture), architecture.intermediate_size
    if not experts and layout.ep * layout.etp > 1:
        raise UsageError(f"{setup.model.name} has no experts. Set {key}.ep and {key}.etp to 1.")
    if layout.sequence_parallel and layout.tp == 1:
        raise UsageError(f"{key}.sequence_parallel needs {key}.tp above 1.")

    def fits_heads(tp: int) -> bool:
        return heads % tp == width % tp == 0 and 0 in (kv_heads % tp, tp % kv_heads)

    rules: list[tuple[str, str, Callable[[int], bool]]] = [
        ("tp", f"{heads} heads, {kv_heads} key heads and MLP width of {width}", fits_heads)
    ]
    sizes = {"ep": (experts, "experts")}
    if experts:
        sizes["etp"] = architecture.moe_intermediate_size, "channels in each expert"
    if not any("pipeline" in option for option in setup.side.engine_options):
        sizes["pp"] = architecture.num_hidden_layers, "layers"
    rules += [(name, f"{n} {what}", partial(_divides, n)) for name, (n, what) in sizes.items()]
    for name, what, fits in rules:
        if not fits(size := getattr(layout, name)):
            valid = [str(other) for other in range(1, 65) if fits(other)]
            raise UsageError(
                f"{key}.{name}={size} does not divide the model's {what}. Use {', '.join(valid)}."
            )
    ranks = setup.rank.count
    if ranks % (layout.tp * layout.pp) or ranks % (layout.ep * layout.etp * layout.pp):
        raise UsageError(
            f"{key} does not divide its {ranks} ranks. Use a number of ranks that is a multiple "
            "of both tp × pp and ep × etp × pp."
        )


def _divides(whole: int, part: int) -> bool:
    return whole % part == 0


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
