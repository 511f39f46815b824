"""The losses that Megatron's router computes from its logits."""

from inspect import signature
from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import compute_routing_scores_for_aux_loss
from torch import Tensor

from harnesses.kernels.gradients import differentiable
from harnesses.megatron.compat import require


def has_losses(router: Any) -> bool:
    return router.is_aux_loss_enabled() or router.config.moe_z_loss_coeff is not None


def with_losses(
    router: Any, probs: Tensor, logits: Tensor, padding: Tensor | None, packing: Any
) -> Tensor:
    """The same `probs`, whose backward pass also runs the losses'. Megatron logs them as usual.

    `logits` are [length, batch, experts], and `padding` is true at its [length, batch] dead rows.
    """
    require(router, "_apply_aux_loss", "_apply_seq_aux_loss", "_apply_global_aux_loss")
    shape, masked = logits.shape[:2], padding is not None
    padding = None if padding is None else padding.flatten()
    logits = router.apply_z_loss(logits.flatten(0, 1), padding)
    # The z-loss hangs on the logits, so the backward pass must reach them.
    probs = differentiable(lambda it, _: it.clone(), _past_the_logits, probs, logits)
    fused = getattr(router.config, "moe_router_aux_loss_fusion", router.config.moe_router_fusion)
    # Older releases take a packed row for one sequence.
    packs = [packing] * ("packed_seq_params" in signature(router._apply_aux_loss).parameters)
    chosen, scores = compute_routing_scores_for_aux_loss(
        logits, router.topk, router.score_function, fused, padding
    )
    probs = router._apply_aux_loss(probs, scores, chosen, masked, *packs)
    probs = router._apply_seq_aux_loss(probs, scores, chosen, *shape, masked, *packs)
    return router._apply_global_aux_loss(probs, scores, chosen, masked)


def _past_the_logits(grad: Tensor, probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return grad, torch.zeros_like(logits)
