"""Mamba2's selective scan."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of
from harnesses.kernels.record import Arguments, Draws, Operator, wide
from harnesses.kernels.states import CHUNK, check_scan, chunk_decays, recurrent, suits_tensor_cores


def mamba_scan(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a_log: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    batch: StateBatch,
    state: Tensor | None = None,
) -> Tensor:
    """Scans `x[tokens, H, P]` with `dt[tokens, H]`, and `b` and `c` of shape [tokens, G, N].

    Prefill, decode and training all run this recurrence, a token at a time in float32. Each head
    has its entry of `a_log`, `d` and `dt_bias`, and H / G heads share their `b` and `c`:

        step = softplus(dt + dt_bias)
        h[p, n] = fma(h[p, n], exp(-exp(a_log) * step), step * x[p] * b[n])
        y[p] = (sum of h[p, n] * c[n], in a fixed order) + d * x[p], rounded once

    `state`, float32[slots, H, P, N], holds h. It is read and updated in place, so cutting a
    sequence into calls changes no bit. Without it, sequences start from zeros.
    """
    check("mamba_scan: x", x, ("tokens", "H", "P"))
    tokens, heads, _ = x.shape
    check("mamba_scan: dt", dt, (tokens, heads), (x.dtype,), beside=x)
    check("mamba_scan: b", b, (tokens, "G", "N"), (x.dtype,), beside=x)
    check("mamba_scan: c", c, b.shape, (x.dtype,), beside=x)
    for name, parameter in ("a_log", a_log), ("d", d), ("dt_bias", dt_bias):
        check(f"mamba_scan: {name}", parameter, (heads,), beside=x)
    check_scan("mamba_scan", batch, state, x, b)
    operands = map(unit_stride, (x, dt, b, c, a_log, d, dt_bias))
    return recurrent(backend(x).mamba_scan, _backward, state, *operands, batch)


def _backward(
    grad: Tensor, x: Tensor, dt: Tensor, b: Tensor, *others: Any
) -> Sequence[Tensor | None]:
    if suits_tensor_cores(x, b):
        return backend(x).mamba_scan_backward(grad, x, dt, b, *others)
    return _plain_backward(grad, x, dt, b, *others)


@derivative_of
def _plain_backward(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a_log: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    batch: StateBatch,
) -> Tensor:
    """All sequences as one stream, in which nothing passes from one owner to another."""
    owners = batch.owners(len(x))
    real = (owners >= 0)[:, None, None]
    step = softplus(dt.where(real[..., 0], 0) + dt_bias)
    x, b, c = (tensor.where(real, 0) for tensor in (x, b, c))
    b, c = (tensor.repeat_interleave(x.shape[1] // tensor.shape[1], 1) for tensor in (b, c))
    streams = owners, x * step[..., None], b, c, -a_log.exp() * step

    state, carrier = x.new_zeros((1, *x.shape[1:], b.shape[2])), owners[:1]
    results = []
    for owner, u, into, out, rate in zip(*(s.split(CHUNK) for s in streams), strict=True):
        decay, carried = chunk_decays(rate, owner, carrier)
        within = torch.einsum("ijh,jhp->ihp", torch.einsum("ihn,jhn->ijh", out, into) * decay, u)
        results.append(within + torch.einsum("ihn,shpn->ihp", out, state) * carried)
        added = torch.einsum("sjhp,jhn->shpn", decay[-1:, ..., None] * u, into)
        state, carrier = state * carried[-1:, ..., None] + added, owner[-1:]
    return torch.cat(results) + d[:, None] * x


def _state(slots: int, x: Tensor, b: Tensor, **_: Any) -> Tensor:
    return x.new_zeros((slots, *x.shape[1:], b.shape[2]), dtype=torch.float32)


def _reference(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a_log: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    batch: StateBatch,
) -> Tensor:
    steps = softplus(wide(dt) + dt_bias)
    decays, inputs = (-a_log.exp() * steps).exp(), steps[..., None] * x
    b, c = (wide(each).repeat_interleave(x.shape[1] // b.shape[1], 1) for each in (b, c))
    results = []
    for start, stop in pairwise(batch.offsets.tolist()):
        state = steps.new_zeros(())
        for at in range(start, stop):
            state = state * decays[at, :, None, None] + inputs[at, :, :, None] * b[at, :, None]
            results.append((state * c[at, :, None]).sum(-1))
    return (torch.stack(results) + d[:, None] * x).to(x.dtype)


def _sample(draw: Draws, rows: int, heads: int, width: int, groups: int, size: int) -> Arguments:
    b, c = draw.normal(2, rows, groups, size)
    x, dt = draw.normal(rows, heads, width), draw.normal(rows, heads)
    a_log, d, dt_bias = draw.uniform(3, heads)
    parameters = {"a_log": a_log * 2, "d": d, "dt_bias": dt_bias - 4}
    batch = StateBatch(draw.sequences(rows))
    return {"x": x, "dt": dt, "b": b, "c": c, **parameters, "batch": batch}


OPERATOR = Operator(
    mamba_scan, ("x", "dt", "b", "c"), _reference, _sample, widened=True, state=_state, loops=True
)
