"""The router of an MoE layer."""

import torch
from torch import Tensor

from harnesses.kernels.dispatch import INDICES, backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.linear import linear_backward
from harnesses.kernels.record import Arguments, Draws, Operator, wide


def route(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    normalize: bool = True,
    dtype: torch.dtype = torch.float32,
    ids: Tensor | None = None,
    sigmoid_bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses experts for `x[rows, H]`: float32 probabilities and int32 ids, both [rows, top_k].

    Scores against `weight[E, H]` are accumulated in `dtype`, float32 or float64, in a fixed order.
    The highest scores win, and a tie goes to the lower id. Probabilities are the softmax over all
    experts, renormalised over the chosen ones if `normalize`. Slots are in ascending expert id.
    `ids[rows, top_k]` forces the choice, which replays another run's routing.

    With `sigmoid_bias[E]`, the highest of sigmoid(score) + bias win instead. Probabilities are the
    sigmoids without the bias, divided by their sum + 1e-20 if `normalize`, times `scale`.
    """
    check("route: x", x, ("rows", "H"))
    check("route: weight", weight, ("E", x.shape[1]), beside=x)
    if not 1 <= top_k <= weight.shape[0]:
        raise ValueError(f"route: top_k={top_k} is out of range. Use 1 to {weight.shape[0]}.")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"route: dtype is {dtype}. Use torch.float32 or torch.float64.")
    check("route: ids", ids, (x.shape[0], top_k), INDICES, beside=x)
    check("route: sigmoid_bias", sigmoid_bias, weight.shape[:1], beside=x)
    if sigmoid_bias is None and scale != 1.0:
        raise ValueError(f"route: scale={scale} needs a sigmoid_bias, which may be zeros.")
    if ids is not None:
        ids = ids.sort(-1).values.int().contiguous()

    kernels, scores = backend(x), router_logits(x, weight, dtype)
    if sigmoid_bias is None:
        probs, chosen = kernels.top_experts(scores.detach(), top_k, normalize, ids)
        return differentiable(lambda *_: probs, _backward, scores, chosen, normalize), chosen
    bias = unit_stride(sigmoid_bias.detach())
    probs, chosen = kernels.top_sigmoids(scores.detach(), bias, top_k, normalize, scale, ids)
    arguments = scores, chosen, normalize, scale
    return differentiable(lambda *_: probs, _sigmoid_backward, *arguments), chosen


def router_logits(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The scores [rows, E] that `route` chooses by, for arguments that it has accepted."""
    if x.dtype != weight.dtype:  # Some models keep the router's weight in float32.
        x, weight = x.float(), weight.float()
    operands = unit_stride(x), unit_stride(weight)
    return differentiable(backend(x).matmul, linear_backward, *operands, None, dtype)


@derivative_of
def _backward(scores: Tensor, ids: Tensor, normalize: bool) -> Tensor:
    if normalize:
        return scores.gather(1, ids.long()).softmax(-1)
    return scores.softmax(-1).gather(1, ids.long())


@derivative_of
def _sigmoid_backward(scores: Tensor, ids: Tensor, normalize: bool, scale: float) -> Tensor:
    shares = scores.gather(1, ids.long()).sigmoid()
    return shares / (shares.sum(-1, keepdim=True) + 1e-20 if normalize else 1) * scale


def _reference(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    normalize: bool,
    dtype: torch.dtype,
    ids: None = None,
    sigmoid_bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    scores = wide(x) @ wide(weight).T
    shares = scores.softmax(-1) if sigmoid_bias is None else scores.sigmoid()
    chosen = (shares if sigmoid_bias is None else shares + sigmoid_bias).topk(top_k).indices
    probs = shares.gather(1, chosen)
    return probs / (probs.sum(-1, keepdim=True) if normalize else 1) * scale, chosen


def _sample(
    draw: Draws, rows: int, width: int, count: int, choice: Arguments, scale: float | None
) -> Arguments:
    """`scale` is that of a sigmoid router."""
    weight = draw.normal(count, width, scale=width**-0.5)
    arguments = {"x": draw.normal(rows, width), "weight": weight} | choice
    if scale is None:
        return arguments
    return arguments | {"ids": None, "sigmoid_bias": draw.uniform(count) / 10, "scale": scale}


OPERATOR = Operator(route, ("x", "ids"), _reference, _sample)
