"""Each operator in plain PyTorch, at the dtype of its inputs: float64 makes it the reference."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harnesses.kernels import AttentionBatch, Kernels, StateBatch


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _weighted(x: Tensor, probs: Tensor | None) -> Tensor:
    return x if probs is None else (x * probs[:, None]).to(x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any) -> Tensor:
    return functional.linear(x, weight, bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def rope(x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
    cos, sin = table[positions].to(x.dtype)[:, None].chunk(2, -1)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attention(q: Tensor, k: Tensor, v: Tensor, batch: AttentionBatch, scale: float) -> Tensor:
    """Of whole sequences."""
    results = []
    for start, stop in pairwise(batch.query_offsets.tolist()):
        heads = (each[None, start:stop].transpose(1, 2) for each in (q, k, v))
        options = {"is_causal": True, "scale": scale, "enable_gqa": True}
        results.append(functional.scaled_dot_product_attention(*heads, **options)[0])  # type: ignore[arg-type]
    return torch.cat(results, 1).transpose(0, 1)


def swiglu(gate: Tensor, up: Tensor, probs: Tensor | None = None) -> Tensor:
    return _weighted(functional.silu(gate) * up, probs)


def squared_relu(x: Tensor, probs: Tensor | None = None) -> Tensor:
    return _weighted(x.relu().square(), probs)


def route(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    normalize: bool,
    dtype: torch.dtype,
    ids: None = None,
    sigmoid_bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    scores = _wide(x) @ _wide(weight).T
    shares = scores.softmax(-1) if sigmoid_bias is None else scores.sigmoid()
    chosen = (shares if sigmoid_bias is None else shares + sigmoid_bias).topk(top_k).indices
    probs = shares.gather(1, chosen)
    return probs / (probs.sum(-1, keepdim=True) if normalize else 1) * scale, chosen


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Each expert's weight is widened in its turn, since all at once may not fit."""
    parts = zip(x.split(offsets.diff().tolist()), weight, strict=True)
    return torch.cat([rows @ own.to(x.dtype).T for rows, own in parts if len(rows)])


def experts(
    x: Tensor, ids: Tensor, probs: Tensor, w1: Tensor, w2: Tensor, activation: str
) -> Tensor:
    owners, order = ids.flatten().long().sort()
    offsets = functional.pad(owners.bincount(minlength=len(w1)).cumsum(0), (1, 0))
    hidden, shares = grouped_linear(x[order // ids.shape[1]], w1, offsets), probs.flatten()[order]
    if activation == "swiglu":
        gate, up = hidden.chunk(2, -1)
        hidden = swiglu(gate, up, shares)
    else:
        hidden = squared_relu(hidden, shares)
    return grouped_linear(hidden, w2, offsets)[order.argsort()].unflatten(0, ids.shape)


def combine(outputs: Tensor) -> Tensor:
    return outputs.sum(1)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor, batch: StateBatch) -> Tensor:
    results = []
    for rows in x.split(batch.offsets.diff().tolist()):
        padded = functional.pad(rows.T, (weight.shape[1] - 1, 0))
        results.append(functional.conv1d(padded, weight[:, None], bias, groups=len(weight)).T)
    return functional.silu(torch.cat(results))


def mamba_scan(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a_log: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    batch: StateBatch,
) -> Tensor:
    steps = functional.softplus(_wide(dt) + dt_bias)
    decays, inputs = (-a_log.exp() * steps).exp(), steps[..., None] * x
    b, c = (_wide(each).repeat_interleave(x.shape[1] // b.shape[1], 1) for each in (b, c))
    results = []
    for start, stop in pairwise(batch.offsets.tolist()):
        state = steps.new_zeros(())
        for at in range(start, stop):
            state = state * decays[at, :, None, None] + inputs[at, :, :, None] * b[at, :, None]
            results.append((state * c[at, :, None]).sum(-1))
    return (torch.stack(results) + d[:, None] * x).to(x.dtype)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int) -> Tensor:
    parts = (functional.silu(gate) * x).unflatten(1, (groups, -1))
    return functional.rms_norm(parts, parts.shape[-1:], None, eps).flatten(1) * weight


def logprobs(
    logits: Tensor,
    tokens: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Tensor:
    logits = _wide(logits) / temperature
    if top_k is not None:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ranked = logits.sort(descending=True).values
        short_of_p = (ranked.softmax(-1).cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
        logits = logits.masked_fill(logits < ranked.gather(1, short_of_p), -torch.inf)
    return logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


_FUNCTIONS = (
    *(linear, rms_norm, rope, attention, swiglu, squared_relu, route, grouped_linear, experts),
    *(combine, causal_conv, mamba_scan, gated_rms_norm, logprobs),
)
PLAIN = Kernels({each.__name__: each for each in _FUNCTIONS} | {"row_parallel_linear": linear})
