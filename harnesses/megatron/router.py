"""The invariant forward pass of Megatron's router, with its replay and its auxiliary losses."""

from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.router_replay import RouterReplayAction
from torch import Tensor

from certify.protocol import UsageError
from harnesses.kernels import Kernels
from harnesses.kernels.route import router_logits
from harnesses.megatron.compat.losses import has_losses, with_losses


def router_forward(
    kernels: Kernels,
    router: Any,
    hidden: Tensor,
    ids: Tensor | None = None,
    padding_mask: Tensor | None = None,
    packed_seq_params: Any = None,
) -> tuple[Tensor, Tensor]:
    """Probabilities and ids [rows, top_k] for [length, batch, hidden]. `ids` forces the choice."""
    config, x, replay = router.config, hidden.reshape(-1, hidden.shape[-1]), router.router_replay
    action = None if replay is None else replay.router_replay_action
    if ids is None and action not in (None, RouterReplayAction.RECORD):
        scores = x.new_empty(()).expand(len(x), len(router.weight))  # It picks from these in vain.
        ids = replay.get_replay_topk(scores, router.topk)[1]

    dtype = torch.float64 if config.moe_router_dtype == "fp64" else torch.float32
    route, forced = kernels.route, () if ids is None else (ids,)
    if config.moe_router_enable_expert_bias:
        scale = config.moe_router_topk_scaling_factor
        route = partial(route, sigmoid_bias=router.expert_bias, scale=scale)
        if (groups := config.moe_router_num_groups or 1) > 1:
            route = partial(route, groups=groups, top_groups=config.moe_router_group_topk)
    if router.bias is not None:
        route = partial(route, bias=router.bias)
    normalize = not config.moe_router_pre_softmax
    probs, chosen = route(x, router.weight, router.topk, normalize, dtype, *forced)

    if action == RouterReplayAction.RECORD:
        replay.record_indices(chosen.long())
    if router.training and torch.is_grad_enabled() and has_losses(router):
        if router.tp_group.size() > 1 and not config.sequence_parallel:
            raise UsageError(
                "Under tensor parallelism, a router's auxiliary loss has the right gradient only "
                "with sequence_parallel=True. Set that, or switch the loss off."
            )
        logits = router_logits(x, router.weight, dtype, router.bias).view(*hidden.shape[:2], -1)
        probs = with_losses(router, probs, logits, padding_mask, packed_seq_params)
    return probs, chosen
