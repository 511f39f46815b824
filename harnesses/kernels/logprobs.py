"""Logprobs under temperature, top-k and top-p."""

import math
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels.dispatch import INDICES, backend, check, unit_stride
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.record import Arguments, Draws, Operator, wide

_UNIT_MASS = 2.0**40  # Masses are at most 1, so int64 holds the sum of 2^22 of them.
_SORTED_AT_ONCE = 2**24  # Top-p needs some 40 bytes for each logit that it sorts.
_WIDENED_AT_ONCE = 2**22  # On a CPU, a larger copy costs more in page faults than in arithmetic.


def logprobs(
    logits: Tensor,
    tokens: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Tensor:
    """The float32 logprob of `tokens[rows]` under `logits[rows, V]`, after `truncate`.

    Float32 exponentials of the logits less their maximum are summed in a fixed order. A removed
    token gives −inf and no gradient. A NaN anywhere in a row gives NaN.
    """
    _check("logprobs", logits, temperature, top_k, top_p)
    check("logprobs: tokens", tokens, logits.shape[:1], INDICES, beside=logits)
    operands = unit_stride(logits), unit_stride(tokens)
    return differentiable(_forward, _backward, *operands, temperature, top_k, top_p)


def truncate(
    logits: Tensor, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1.0
) -> Tensor:
    """The float32 logits to sample from, [rows, V], with −inf at removed tokens.

    Logits are divided by the temperature in float32. Top-k keeps the k largest, and top-p then
    keeps the fewest of those whose share of the probability reaches p. Both keep every token that
    ties with the last one kept. Top-p adds probabilities as integers, so no order can change it.
    """
    _check("truncate", logits, temperature, top_k, top_p)
    return _process(logits, temperature, top_k, top_p).float()


def _check(name: str, logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> None:
    check(f"{name}: logits", logits, ("rows", "V"))
    if not 0 < temperature < math.inf:
        raise ValueError(f"{name}: temperature={temperature} must be above 0. Greedy is top_k=1.")
    if top_k is not None and top_k < 1:
        raise ValueError(f"{name}: top_k={top_k} keeps no token. Use at least 1, or None.")
    if not 0 < top_p <= 1:
        raise ValueError(f"{name}: top_p={top_p} must be above 0 and at most 1.")


def _process(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    if temperature != 1:
        # On CUDA, dividing by a Python number multiplies by its reciprocal instead.
        logits = logits.float() / logits.new_full((1,), temperature, dtype=torch.float32)
    # NaN is less than nothing, so it survives both masks.
    if top_k is not None and top_k < logits.shape[1]:
        floor = logits.detach().topk(top_k).values[:, -1:]
        logits = logits.masked_fill(logits < floor, -math.inf)
    if top_p < 1:
        chunks = logits.detach().split(max(1, _SORTED_AT_ONCE // logits.shape[1]))
        floor = torch.cat([_least_in_nucleus(chunk, top_p) for chunk in chunks])
        logits = logits.masked_fill(logits < floor, -math.inf)
    return logits


def _least_in_nucleus(logits: Tensor, top_p: float) -> Tensor:
    ranked = logits.float().contiguous().sort(descending=True).values
    masses = backend(logits).exp(ranked - ranked[:, :1]).nan_to_num(0.0)
    running = (masses * _UNIT_MASS).long().cumsum(-1)
    total = running[:, -1:]
    needed = (total.double() * top_p).ceil().long().minimum(total)
    return ranked.gather(1, torch.searchsorted(running, needed))


def _forward(logits: Tensor, tokens: Tensor, *settings: Any) -> Tensor:
    at_once = 1 + _WIDENED_AT_ONCE // max(1, logits.shape[1])
    if logits.is_cpu and len(logits) > at_once:
        pieces = zip(logits.split(at_once), tokens.split(at_once), strict=True)
        return torch.cat([_forward(*piece, *settings) for piece in pieces])
    processed = unit_stride(_process(logits, *settings))
    return backend(logits).log_softmax_at(processed, tokens)


def _backward(
    grad: Tensor, logits: Tensor, tokens: Tensor, temperature: float, *cuts: Any
) -> tuple[Tensor]:
    processed = _process(logits, temperature, *cuts)
    index = tokens.long().unsqueeze(1)
    removed = processed.gather(1, index) == -math.inf
    grad = (grad.unsqueeze(1) / temperature).masked_fill(removed, 0)
    if logits.is_cuda:
        return (backend(logits).log_softmax_backward(grad[:, 0], unit_stride(processed), tokens),)
    return (processed.softmax(-1, dtype=torch.float32).mul_(-grad).scatter_add_(1, index, grad),)


def stock_truncate(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """`truncate` in plain PyTorch."""
    logits = wide(logits) / temperature
    if top_k is not None and top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ranked = logits.sort(descending=True).values
        short_of_p = (ranked.softmax(-1).cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
        logits = logits.masked_fill(logits < ranked.gather(1, short_of_p), -torch.inf)
    return logits


def _reference(
    logits: Tensor,
    tokens: Tensor,
    temperature: float = 1,
    top_k: int | None = None,
    top_p: float = 1,
) -> Tensor:
    processed = stock_truncate(logits, temperature, top_k, top_p)
    return processed.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def _sample(draw: Draws, rows: int, vocabulary: int, truncated: bool) -> Arguments:
    logits = draw.normal(rows, vocabulary, scale=2)
    if not truncated:
        return {"logits": logits, "tokens": draw.integers(vocabulary, rows)}
    settings = {"temperature": 1.3, "top_k": min(50, vocabulary), "top_p": 0.9}
    return {"logits": logits, "tokens": logits.argmax(-1)} | settings


OPERATOR = Operator(logprobs, ("logits", "tokens"), _reference, _sample)
