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
    groups: int = 1,
    top_groups: int = 1,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses experts for `x[rows, H]`: float32 probabilities and int32 ids, both [rows, top_k].

    Scores against `weight[E, H]` are accumulated in `dtype`, float32 or float64, in a fixed order.
    `bias[E]` is added to them last, in `dtype`. The highest scores win, and a tie goes to the lower
    id. Probabilities are the softmax over all experts, renormalised over the chosen ones if
    `normalize`. Slots are in ascending expert id. `ids[rows, top_k]` forces the choice, which
    replays another run's routing.

    With `sigmoid_bias[E]`, the highest of sigmoid(score) + that win instead. Probabilities are the
    sigmoids without it, divided by their sum + 1e-20 if `normalize`, times `scale`.
    The experts may form equal `groups` of neighbouring ids. The choice is then among the
    `top_groups` whose two highest values have the highest sum, and a tie goes to the lower group.
    """
    check("route: x", x, ("rows", "H"))
    check("route: weight", weight, ("E", x.shape[1]), beside=x)
    if not 1 <= top_k <= weight.shape[0]:
        raise ValueError(f"route: top_k={top_k} is out of range. Use 1 to {weight.shape[0]}.")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"route: dtype is {dtype}. Use torch.float32 or torch.float64.")
    check("route: ids", ids, (x.shape[0], top_k), INDICES, beside=x)
    check("route: sigmoid_bias", sigmoid_bias, weight.shape[:1], beside=x)
    check("route: bias", bias, weight.shape[:1], beside=x)
    if sigmoid_bias is None and scale != 1.0:
        raise ValueError(f"route: scale={scale} needs a sigmoid_bias, which may be zeros.")
    if (groups, top_groups) != (1, 1):
        _check_groups(len(weight), top_k, groups, top_groups, sigmoid_bias)
    if ids is not None:
        ids = ids.sort(-1).values.int().contiguous()

    kernels, scores = backend(x), router_logits(x, weight, dtype, bias)
    if sigmoid_bias is None:
        probs, chosen = kernels.top_experts(scores.detach(), top_k, normalize, ids)
        return differentiable(lambda *_: probs, _backward, scores, chosen, normalize), chosen
    preference = unit_stride(sigmoid_bias.detach())
    choice = top_k, normalize, scale, ids, groups, top_groups
    probs, chosen = kernels.top_sigmoids(scores.detach(), preference, *choice)
    arguments = scores, chosen, normalize, scale
    return differentiable(lambda *_: probs, _sigmoid_backward, *arguments), chosen


def _check_groups(experts: int, top_k: int, groups: int, kept: int, bias: Tensor | None) -> None:
    if bias is None:
        raise ValueError(f"route: groups={groups} needs a sigmoid_bias, which may be zeros.")
    if (
        not 1 <= kept <= groups <= experts // 2
        or experts % groups
        or experts // groups * kept < top_k
    ):
        raise ValueError(
            f"route: cannot choose {top_k} of {experts} experts from {kept} of {groups} groups. "
            "Use equal groups of two or more, and keep enough of them."
        )


def router_logits(
    x: Tensor, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """The scores [rows, E] that `route` chooses by, for arguments that it has accepted."""
    if x.dtype != weight.dtype:  # Some models keep the router's weight in float32.
        x, weight = x.float(), weight.float()
    operands = unit_stride(x), unit_stride(weight), unit_stride(bias)
    return differentiable(backend(x).matmul, linear_backward, *operands, dtype)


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
    groups: int = 1,
    top_groups: int = 1,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores = wide(x) @ wide(weight).T + (0 if bias is None else bias)
    shares = scores.softmax(-1) if sigmoid_bias is None else scores.sigmoid()
    ranks = shares if sigmoid_bias is None else shares + sigmoid_bias
    if groups > 1:
        grouped = ranks.unflatten(1, (groups, -1))
        sums = grouped.topk(2).values.sum(-1)
        kept = torch.zeros_like(sums, dtype=torch.bool).scatter(1, sums.topk(top_groups)[1], True)
        ranks = grouped.where(kept[..., None], -torch.inf).flatten(1)
    chosen = ranks.topk(top_k).indices
    probs = shares.gather(1, chosen)
    return probs / (probs.sum(-1, keepdim=True) if normalize else 1) * scale, chosen


def _sample(
    draw: Draws,
    rows: int,
    width: int,
    count: int,
    choice: Arguments,
    scale: float | None,
    biased: bool = False,
) -> Arguments:
    """`scale` is that of a sigmoid router."""
    weight = draw.normal(count, width, scale=width**-0.5)
    arguments = {"x": draw.normal(rows, width), "weight": weight} | choice
    if biased:
        arguments["bias"] = draw.normal(count, scale=0.5)
    if scale is None:
        return arguments
    return arguments | {"ids": None, "sigmoid_bias": draw.uniform(count) / 10, "scale": scale}


OPERATOR = Operator(route, ("x", "ids"), _reference, _sample)
