"""The router's choice of experts."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.exp import accurate_exp
from harnesses.kernels.gpu.launch import launch, next_power_of_two
from harnesses.kernels.gpu.tree import tree_sum


@triton.jit
def _divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Correctly rounded division, which `/` is only in float64."""
    if numerator.dtype == tl.float64:
        quotient = numerator / denominator
    else:
        quotient = tl.div_rn(numerator, denominator)
    return quotient


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return _divide(tl.full(x.shape, 1.0, x.dtype), 1.0 + accurate_exp(-x))


@triton.jit
def _best(keys: tl.tensor, among: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tl.tuple:
    """The highest of some keys, and the first expert that has it."""
    best = tl.max(tl.where(among, keys, float("-inf")))
    return best, tl.min(tl.where(among & (keys == best), expert, EXPERTS))


@triton.jit
def _in_top_groups(
    keys: tl.tensor,
    expert: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Whether each expert's group is among those whose two highest keys have the highest sums."""
    SIZE: tl.constexpr = EXPERTS // GROUPS
    group, sums = expert // SIZE, keys
    for number in range(GROUPS):
        first, winner = _best(keys, group == number, expert, EXPERTS)
        second = _best(keys, (group == number) & (expert != winner), expert, EXPERTS)[0]
        sums = tl.where(group == number, first + second, sums)
    left = expert < EXPERTS
    for _ in range(TOP_GROUPS):
        left &= group != _best(sums, left, expert, EXPERTS)[1] // SIZE
    return (expert < EXPERTS) & ~left


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["scores", "forced"])
def _top_experts(
    probs: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    forced: tl.tensor,
    bias: tl.tensor,
    stride: tl.tensor,
    SCALE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * stride
    expert = tl.arange(0, BLOCK)[None, :]
    slot = tl.arange(0, SLOTS)[None, :]
    used = slot < TOP_K
    values = tl.load(scores + expert, expert < EXPERTS, float("-inf"))

    if forced is None:
        keys = values
        if bias is not None:
            keys = _sigmoid(values) + tl.load(bias + expert, expert < EXPERTS, 0.0).to(values.dtype)
        keys = tl.where(keys == keys, keys, float("-inf"))
        free = expert < EXPERTS
        if GROUPS > 1:
            free = _in_top_groups(keys, expert, EXPERTS, GROUPS, TOP_GROUPS)
        chosen = tl.full((1, SLOTS), EXPERTS, tl.int32)
        for rank in range(TOP_K):
            winner = _best(keys, free, expert, EXPERTS)[1]
            chosen = tl.where(slot == rank, winner, chosen)
            free &= expert != winner
    else:
        chosen = tl.load(forced + row * TOP_K + slot, used, EXPERTS).to(tl.int32)
    chosen = tl.sort(chosen, dim=1)

    picked = tl.load(scores + chosen, (chosen >= 0) & (chosen < EXPERTS), float("nan"))
    if bias is None:
        # Renormalising is a softmax over the chosen alone, which forced experts cannot underflow.
        terms = tl.where(used, picked, float("-inf")) if NORMALIZE else values
        peak = tl.max(terms, axis=1, keep_dims=True)
        shares = _divide(accurate_exp(picked - peak), tree_sum(accurate_exp(terms - peak)))
    else:
        shares = tl.where(used, _sigmoid(picked), 0.0)
        if NORMALIZE:
            shares = _divide(shares, tree_sum(shares) + 1e-20)
        shares *= SCALE
    tl.store(probs + row * TOP_K + slot, shares, used)
    tl.store(ids + row * TOP_K + slot, chosen, used)


def top_experts(
    scores: torch.Tensor, top_k: int, normalize: bool, ids: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 probabilities and int32 ids of each row's experts, in ascending order of id.

    The experts are `ids`, or else the `top_k` highest scores, with ties going to the lower id and
    NaN counting as -inf. The softmax is over all experts, or over the chosen if `normalize`. It
    is summed over a fixed tree in the scores' dtype, and rounded once.
    """
    return _choose(scores, None, top_k, normalize, 1.0, ids)


def top_sigmoids(
    scores: torch.Tensor,
    bias: torch.Tensor,
    top_k: int,
    normalize: bool,
    scale: float,
    ids: torch.Tensor | None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `top_experts`, choosing on sigmoid + bias, and weighing by the sigmoids times `scale`."""
    return _choose(scores, bias, top_k, normalize, float(scale), ids, groups, top_groups)


def _choose(
    scores: torch.Tensor,
    bias: torch.Tensor | None,
    top_k: int,
    normalize: bool,
    scale: float,
    ids: torch.Tensor | None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, experts = scores.shape
    probs = scores.new_empty((rows, top_k), dtype=torch.float32)
    chosen = scores.new_empty((rows, top_k), dtype=torch.int32)
    launch(
        _top_experts,
        rows,
        *(probs, chosen, scores, None if ids is None else ids.contiguous(), bias),
        *(scores.stride(0), scale, experts, top_k, normalize),
        *(next_power_of_two(experts), max(2, next_power_of_two(top_k)), groups, top_groups),
        num_warps=1,
    )
    return probs, chosen
