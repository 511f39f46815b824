"""Causal, grouped-query attention over packed or paged keys."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator, wide

_CHUNK = 256  # The plain formula holds scores for this many queries at a time.


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of `q[tokens, heads, D]`, with one reduction for decode and prefill.

    A query's result depends only on it and on the keys and values up to its position. These are
    reduced by a float32 online softmax in blocks at fixed absolute positions, so chunking, paging
    and the rest of the batch change no bit.

    With a `window`, a query sees that many keys, its own the last. The blocks stay where they are,
    and the keys before the window get a weight of zero, so a window that hides nothing changes no
    bit. Keys that none of a sequence's queries see are not read, and their pages may be gone.

    `sinks[heads]` are each head's score for one more key, which has no value and is not scaled. Its
    weight joins the softmax's denominator last, in float32.

    `v` may be narrower than `k`, and a view of it. The result is as wide as `v`.

    Sequences with no query or no key are skipped, and rows of no sequence are zeros. Memory past a
    sequence's keys may hold anything. A paged cache is never copied, and has no backward pass.
    """
    check_attention(q, k, v, batch, window, sinks)
    operands = unit_stride(q), unit_stride(k), unit_stride(v), unit_stride(sinks)
    return differentiable(_forward, _backward, *operands, batch, scale, window, keep=q.is_cuda)


def options(window: int | None, sinks: Tensor | None = None) -> dict[str, Any]:
    """The keywords for `attention`. A replacement need not take those that its model lacks."""
    return {name: it for name, it in (("window", window), ("sinks", sinks)) if it is not None}


def check_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: AttentionBatch, window: int | None, sinks: Tensor | None
) -> None:
    if window is not None and not 1 <= window < 2**30:
        raise ValueError(f"attention: window={window} is out of range. Use None, or 1 to 2^30 - 1.")
    paged = batch.block_table is not None
    check("attention: q", q, ("tokens", "heads", "D"))
    leading = ("pages", "page_size") if paged else ("key_tokens",)
    check("attention: k", k, (*leading, "kv_heads", q.shape[2]), (q.dtype,), beside=q)
    check("attention: v", v, (*k.shape[:-1], "V"), (q.dtype,), beside=q)
    check("attention: sinks", sinks, q.shape[1:2], beside=q)
    check("attention: batch", batch.key_lengths, ("n",), (torch.int32,), beside=q)
    if k.shape[-2] == 0 or q.shape[1] % k.shape[-2]:
        raise ValueError(
            f"attention: {k.shape[-2]} key heads do not divide {q.shape[1]} query heads."
        )
    if v.shape[-1] > k.shape[-1]:
        raise ValueError(
            f"attention: v has heads of {v.shape[-1]}. Use at most the {k.shape[-1]} of q and k."
        )
    if paged and (k.stride(-1) != 1 or v.stride(-1) != 1):
        raise ValueError("attention: a paged cache is read in place, so its last stride must be 1.")


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
) -> Tensor:
    return backend(q).attention(q, k, v, batch, scale, window=window, sinks=sinks)


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    result: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    if batch.key_offsets is None:
        raise ValueError("attention: a paged cache has no backward pass. Train with key_offsets.")
    if q.is_cuda:
        return backend(q).attention_backward(grad, q, k, v, batch, scale, result, window, sinks)
    grad_q, grad_k, grad_v = (torch.zeros_like(t, dtype=torch.float32) for t in (q, k, v))
    grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
    for rows, keys in _chunks(batch, window):
        operands = q[rows], k[keys], v[keys], sinks
        of_q, of_k, of_v, of_sinks, *_ = _chunk_backward(grad[rows], *operands, scale, window)
        grad_q[rows] = of_q
        grad_k[keys] += of_k
        grad_v[keys] += of_v
        if grad_sinks is not None:
            grad_sinks += of_sinks
    return grad_q, grad_k, grad_v, grad_sinks


def _chunks(batch: AttentionBatch, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Runs of one sequence's query rows, each with the rows of the packed keys that it sees."""
    assert batch.key_offsets is not None
    offsets, key_offsets = batch.query_offsets.tolist(), batch.key_offsets.tolist()
    for sequence, length in enumerate(batch.key_lengths.tolist()):
        end, first_key = offsets[sequence + 1], key_offsets[sequence]
        for start in range(max(offsets[sequence], end - length), end, _CHUNK):
            rows = slice(start, min(start + _CHUNK, end))
            oldest = max(0, length - (end - start) + 1 - (window or length))
            yield rows, slice(first_key + oldest, first_key + length - (end - rows.stop))


def _visible(q: Tensor, keys: int, window: int | None) -> Tensor:
    """[queries, keys], for queries that are the last of their keys."""
    causal = q.new_ones((len(q), keys), dtype=torch.bool).tril(keys - len(q))
    return causal if window is None else causal.triu(keys - len(q) - window + 1)


def _formula(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, window: int | None
) -> Tensor:
    """For queries that are the last of one sequence's keys."""
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k) * scale
    scores = scores.masked_fill(~_visible(q, len(k), window), -torch.inf)
    if sinks is not None:
        column = sinks.to(q.dtype).view(k.shape[1], -1, 1, 1).expand(-1, -1, len(q), 1)
        scores = torch.cat([scores, column], -1)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(k)], v).flatten(1, 2)


_chunk_backward = derivative_of(_formula)


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Of whole sequences."""
    results = []
    if sinks is not None or v.shape != k.shape:  # PyTorch's fused kernels do not cover these.
        for rows, keys in _chunks(batch, window):
            operands = wide(q[rows]), wide(k[keys]), wide(v[keys])
            results.append(_formula(*operands, sinks, scale, window))
        return torch.cat(results).to(q.dtype)
    for start, stop in pairwise(batch.query_offsets.tolist()):
        heads = (each[None, start:stop].transpose(1, 2) for each in (q, k, v))
        mask = None if window is None else _visible(q[start:stop], stop - start, window)
        given = {"attn_mask": mask, "is_causal": mask is None, "scale": scale, "enable_gqa": True}
        results.append(scaled_dot_product_attention(*heads, **given)[0])  # type: ignore[arg-type]
    return torch.cat(results, 1).transpose(0, 1)


def _sample(
    draw: Draws,
    rows: int,
    heads: int,
    key_heads: int,
    size: int,
    window: int | None = None,
    scale: float | None = None,
    sinks: bool = False,
    value_size: int | None = None,
) -> Arguments:
    """With a `value_size`, the values are that many of each key's first elements."""
    offsets = draw.sequences(rows)
    batch = AttentionBatch(offsets, offsets.diff(), rows, key_offsets=offsets)
    q, k = draw.normal(rows, heads, size), draw.normal(rows, key_heads, size)
    v = k[..., :value_size] if value_size else draw.normal(*k.shape)
    given = options(window, draw.normal(heads, scale=2) if sinks else None)
    return {"q": q, "k": k, "v": v, "batch": batch, "scale": scale or size**-0.5, **given}


OPERATOR = Operator(attention, ("q",), _reference, _sample, widened=True)
