"""The gated delta rule."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of
from harnesses.kernels.record import Arguments, Draws, Operator, wide
from harnesses.kernels.states import CHUNK, check_scan, chunk_decays, recurrent, suits_tensor_cores

_EPSILON = 1e-6


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    batch: StateBatch,
    state: Tensor | None = None,
) -> Tensor:
    """Scans `v[tokens, H, V]` with `q` and `k` [tokens, G, K], and `a` and `b` [tokens, H].

    Prefill, decode and training all run this recurrence, a token at a time in float32. Each head
    has its entry of `a_log` and `dt_bias`, and H / G heads share their `q` and `k`. A dot product
    accumulates with fused multiply-adds, in a fixed order:

        decay = exp(-exp(a_log) * softplus(a + dt_bias))
        unit = 1 / sqrt(k · k + 1e-6)
        u[p] = (1 / (1 + exp(-b)) * unit) * fma(-decay * unit, h[p] · k, v[p])
        h[p, n] = fma(u[p], k[n], h[p, n] * decay)
        y[p] = h[p] · q * (1 / sqrt((q · q + 1e-6) * K)), rounded once

    `state`, float32[slots, H, V, K], holds h. It is read and updated in place, so cutting a
    sequence into calls changes no bit. Without it, sequences start from zeros.
    """
    check("delta_rule: q", q, ("tokens", "G", "K"))
    check("delta_rule: k", k, q.shape, (q.dtype,), beside=q)
    check("delta_rule: v", v, (len(q), "H", "V"), (q.dtype,), beside=q)
    for name, stream in ("a", a), ("b", b):
        check(f"delta_rule: {name}", stream, v.shape[:2], (q.dtype,), beside=q)
    for name, parameter in ("a_log", a_log), ("dt_bias", dt_bias):
        check(f"delta_rule: {name}", parameter, v.shape[1:2], beside=q)
    check_scan("delta_rule", batch, state, v, k)
    operands = map(unit_stride, (q, k, v, a, b, a_log, dt_bias))
    return recurrent(backend(q).delta_rule, _backward, state, *operands, batch)


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Sequence[Tensor | None]:
    if suits_tensor_cores(v, k):
        return backend(q).delta_rule_backward(grad, q, k, v, *rest)
    return _plain_backward(grad, q, k, v, *rest)


def _operands(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, ...]:
    """Each head's scaled query, unit key, values, logarithmic decay and beta."""
    q, k = (it * (it.square().sum(-1, keepdim=True) + _EPSILON).rsqrt() for it in (q, k))
    q, k = (it.repeat_interleave(v.shape[1] // it.shape[1], 1) for it in (q, k))
    return q * q.shape[2] ** -0.5, k, v, -a_log.exp() * softplus(a + dt_bias), b.sigmoid()


@derivative_of
def _plain_backward(*arguments: Any) -> Tensor:
    """All sequences as one stream. Only the state between chunks is kept for the way back."""
    q, k, v, a, b, a_log, dt_bias, batch = arguments
    owners = batch.owners(len(q))
    state, carrier = v.new_zeros((1, *v.shape[1:], k.shape[2])), owners[:1]
    results = []
    for owner, *streams in zip(*(it.split(CHUNK) for it in (owners, q, k, v, a, b)), strict=True):
        given = state, carrier, owner, streams, a_log, dt_bias
        result, state = checkpoint(_chunk, *given, use_reentrant=False, preserve_rng_state=False)
        results.append(result)
        carrier = owner[-1:]
    return torch.cat(results)


def _chunk(
    state: Tensor, carrier: Tensor, owner: Tensor, streams: list[Tensor], *parameters: Tensor
) -> tuple[Tensor, Tensor]:
    """Its results, and the state after it. What its tokens write solves a triangular system."""

    def real(rows: Tensor) -> Tensor:
        return rows.where((owner >= 0).view(-1, *[1] * (rows.dim() - 1)), 0)

    q, k, v, rate, beta = _operands(*map(real, streams), *parameters)
    decay, carried = chunk_decays(rate, owner, carrier)
    system = torch.einsum("ihn,jhn->ijh", k * beta[..., None], k) * decay
    errors = (v - torch.einsum("ihn,shpn->ihp", k, state) * carried) * beta[..., None]
    u = torch.linalg.solve_triangular(
        system.permute(2, 0, 1), errors.transpose(0, 1), upper=False, unitriangular=True
    ).transpose(0, 1)
    within = torch.einsum("ijh,jhp->ihp", torch.einsum("ihn,jhn->ijh", q, k) * decay, u)
    added = torch.einsum("sjhp,jhn->shpn", decay[-1:, ..., None] * u, k)
    result = within + torch.einsum("ihn,shpn->ihp", q, state) * carried
    return real(result), state * carried[-1:, ..., None] + added


def _state(slots: int, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    return v.new_zeros((slots, *v.shape[1:], k.shape[2]), dtype=torch.float32)


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    batch: StateBatch,
) -> Tensor:
    queries, keys, values, rates, betas = _operands(*map(wide, (q, k, v, a, b, a_log, dt_bias)))
    decays, results = rates.exp(), []
    for start, stop in pairwise(batch.offsets.tolist()):
        state = decays.new_zeros(())
        for at in range(start, stop):
            state, key = state * decays[at, :, None, None], keys[at, :, None]
            written = (values[at] - (state * key).sum(-1)) * betas[at, :, None]
            state = state + written[..., None] * key
            results.append((state * queries[at, :, None]).sum(-1))
    return torch.stack(results).to(v.dtype)


def _sample(draw: Draws, rows: int, heads: int, width: int, groups: int, size: int) -> Arguments:
    (q, k), (a, b) = draw.normal(2, rows, groups, size), draw.normal(2, rows, heads)
    streams = {"q": q, "k": k, "v": draw.normal(rows, heads, width), "a": a, "b": b}
    a_log, dt_bias = draw.uniform(2, heads)
    batch = StateBatch(draw.sequences(rows))
    return streams | {"a_log": a_log * 2, "dt_bias": dt_bias - 4, "batch": batch}


OPERATOR = Operator(
    delta_rule, tuple("qkvab"), _reference, _sample, widened=True, state=_state, loops=True
)
