"""Correct operators with another order of summation, or another rounding, than the built-in's."""

import torch

from harnesses import kernels


def split_k_linear(x, weight, bias=None):
    return kernels.row_parallel_linear(x, weight, bias, slices=2)


def blocked_norm(x, weight, eps):
    """The squares are summed in blocks of 16."""
    sums = x.float().square().unflatten(1, (-1, 16)).sum(-1).sum(-1, keepdim=True)
    return (x.float() * torch.rsqrt(sums / x.shape[1] + eps) * weight.float()).to(x.dtype)


def norm_rounded_twice(x, weight, eps):
    return kernels.rms_norm(x, torch.ones_like(weight), eps) * weight


def swiglu_by_sigmoid(gate, up, probs=None):
    result = gate.float() * gate.float().sigmoid() * up.float()
    return (result if probs is None else result * probs[:, None]).to(gate.dtype)


def swiglu_rounded_twice(gate, up, probs=None):
    return kernels.swiglu(gate, torch.ones_like(up), probs) * up


def rope_with_rounded_table(x, positions, table):
    return kernels.rope(x, positions, table.to(x.dtype).float())


def combine_in_pairs(outputs):
    pairs = outputs.unflatten(1, (-1, 2)).float().sum(2).to(outputs.dtype)
    return kernels.combine(pairs)


def route_in_reverse(x, weight, *arguments, **options):
    return kernels.route(x.flip(1), weight.flip(1), *arguments, **options)


def log_of_softmax(logits, tokens, *processing):
    probs = kernels.truncate(logits, *processing).softmax(-1)
    return probs.log().gather(1, tokens[:, None])[:, 0]


def attention_where(chosen, q, k, v, batch, scale):
    """The sequences for which `chosen(queries, keys)` holds take one softmax over all their keys.

    The built-in folds them in block by block. Both work in float32, and round once.
    """
    output = kernels.attention(q, k, v, batch, scale).clone()
    starts, firsts = batch.query_offsets.tolist(), batch.key_offsets.tolist()
    for index, length in enumerate(batch.key_lengths.tolist()):
        rows = slice(starts[index], starts[index + 1])
        keys = slice(firsts[index], firsts[index] + length)
        if chosen(rows.stop - rows.start, length):
            output[rows] = _whole_softmax(q[rows].float(), k[keys].float(), v[keys].float(), scale)
    return output


def _whole_softmax(q, k, v, scale):
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k) * scale
    future = q.new_ones((len(q), len(k)), dtype=torch.bool).triu(len(k) - len(q) + 1)
    weights = scores.masked_fill(future, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
