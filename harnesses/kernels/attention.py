"""Causal, grouped-query attention over packed or paged keys."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator

_BACKWARD_QUERIES = 256  # The backward pass holds scores for this many queries at a time.


def attention(
    q: Tensor, k: Tensor, v: Tensor, batch: AttentionBatch, scale: float, window: int | None = None
) -> Tensor:
    """Attention of `q[tokens, heads, D]`, with one reduction for decode and prefill.

    A query's result depends only on it and on the keys and values up to its position. These are
    reduced by a float32 online softmax in blocks at fixed absolute positions, so chunking, paging
    and the rest of the batch change no bit.

    With a `window`, a query sees that many keys, its own the last. The blocks stay where they are,
    and the keys before the window get a weight of zero, so a window that hides nothing changes no
    bit. Keys that none of a sequence's queries see are not read, and their pages may be gone.

    Sequences with no query or no key are skipped, and rows of no sequence are zeros. Memory past a
    sequence's keys may hold anything. A paged cache is never copied, and has no backward pass.
    """
    check_attention(q, k, v, batch, window)
    operands = unit_stride(q), unit_stride(k), unit_stride(v)
    forward = partial(backend(q).attention, window=window)
    backward = partial(_backward, window=window)
    return differentiable(forward, backward, *operands, batch, scale, keep=q.is_cuda)


def windowed(window: int | None) -> dict[str, int]:
    """The keyword for `attention`, which a replacement need not take if the model has no window."""
    return {} if window is None else {"window": window}


def check_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: AttentionBatch, window: int | None
) -> None:
    if window is not None and not 1 <= window < 2**30:
        raise ValueError(f"attention: window={window} is out of range. Use None, or 1 to 2^30 - 1.")
    paged = batch.block_table is not None
    check("attention: q", q, ("tokens", "heads", "D"))
    leading = ("pages", "page_size") if paged else ("key_tokens",)
    check("attention: k", k, (*leading, "kv_heads", q.shape[2]), (q.dtype,), beside=q)
    check("attention: v", v, k.shape, (q.dtype,), beside=q)
    check("attention: batch", batch.key_lengths, ("n",), (torch.int32,), beside=q)
    if k.shape[-2] == 0 or q.shape[1] % k.shape[-2]:
        raise ValueError(
            f"attention: {k.shape[-2]} key heads do not divide {q.shape[1]} query heads."
        )
    if paged and (k.stride(-1) != 1 or v.stride(-1) != 1):
        raise ValueError("attention: a paged cache is read in place, so its last stride must be 1.")


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: AttentionBatch,
    scale: float,
    result: Tensor | None = None,
    *,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if batch.key_offsets is None:
        raise ValueError("attention: a paged cache has no backward pass. Train with key_offsets.")
    if q.is_cuda:
        return backend(q).attention_backward(grad, q, k, v, batch, scale, result, window)
    grad_q, grad_k, grad_v = (torch.zeros_like(t, dtype=torch.float32) for t in (q, k, v))
    offsets, key_offsets = batch.query_offsets.tolist(), batch.key_offsets.tolist()
    for sequence, length in enumerate(batch.key_lengths.tolist()):
        end, first_key = offsets[sequence + 1], key_offsets[sequence]
        for start in range(max(offsets[sequence], end - length), end, _BACKWARD_QUERIES):
            rows = slice(start, min(start + _BACKWARD_QUERIES, end))
            oldest = max(0, length - (end - start) + 1 - (window or length))
            keys = slice(first_key + oldest, first_key + length - (end - rows.stop))
            operands = q[rows], k[keys], v[keys]
            of_q, of_k, of_v, *_ = _chunk_backward(grad[rows], *operands, scale, window)
            grad_q[rows] = of_q
            grad_k[keys] += of_k
            grad_v[keys] += of_v
    return grad_q, grad_k, grad_v


def _visible(q: Tensor, keys: int, window: int | None) -> Tensor:
    """[queries, keys], for queries that are the last of their keys."""
    causal = q.new_ones((len(q), keys), dtype=torch.bool).tril(keys - len(q))
    return causal if window is None else causal.triu(keys - len(q) - window + 1)


@derivative_of
def _chunk_backward(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k) * scale
    weights = scores.masked_fill(~_visible(q, len(k), window), -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, batch: AttentionBatch, scale: float, window: int | None = None
) -> Tensor:
    """Of whole sequences."""
    results = []
    for start, stop in pairwise(batch.query_offsets.tolist()):
        heads = (each[None, start:stop].transpose(1, 2) for each in (q, k, v))
        mask = None if window is None else _visible(q[start:stop], stop - start, window)
        options = {"attn_mask": mask, "is_causal": mask is None, "scale": scale, "enable_gqa": True}
        results.append(scaled_dot_product_attention(*heads, **options)[0])  # type: ignore[arg-type]
    return torch.cat(results, 1).transpose(0, 1)


def _sample(
    draw: Draws, rows: int, heads: int, key_heads: int, size: int, window: int | None = None
) -> Arguments:
    offsets = draw.sequences(rows)
    batch = AttentionBatch(offsets, offsets.diff(), rows, key_offsets=offsets)
    q, k, v = (draw.normal(rows, count, size) for count in (heads, key_heads, key_heads))
    return {"q": q, "k": k, "v": v, "batch": batch, "scale": size**-0.5, **windowed(window)}


OPERATOR = Operator(attention, ("q",), _reference, _sample, widened=True)
