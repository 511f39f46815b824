"""An operator and its neighbour in one launch, with the bits that the two give in turn.

They are for generation on a GPU. Elsewhere, and for an operator that is replaced or observed, the
parts run one by one. Either way, each operator's call is counted.
"""

import torch
from torch import Tensor

from harnesses.kernels.attention import check_attention, options
from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.rope import check_rope
from harnesses.kernels.stack import Kernels, may_fuse


def add_rms_norm(
    kernels: Kernels, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of `x[rows, H] + residual`, and that sum, which is rounded before the norm."""
    check("rms_norm: x", x, ("rows", "H"))
    check("rms_norm: residual", residual, x.shape, (x.dtype,), beside=x)
    if not _fuses(kernels, x, "rms_norm"):
        total = x + residual
        return kernels.rms_norm(total, weight, eps), total
    check("rms_norm: weight", weight, x.shape[1:], beside=x)
    kernels.calls["rms_norm"] += 1
    return backend(x).add_rms_norm(unit_stride(x), residual, unit_stride(weight), eps)


def rms_norm_rope(
    kernels: Kernels, x: Tensor, weight: Tensor, eps: float, positions: Tensor, table: Tensor
) -> Tensor:
    """`rms_norm` of each head of `x[rows, heads, D]`, then `rope`.

    Fused if D is a power of two, and the table rotates all of it.
    """
    suits = x.shape[-1].bit_count() == 1 and table.shape[-1] == x.shape[-1]
    if not (suits and _fuses(kernels, x, "rms_norm", "rope")):
        normalised = kernels.rms_norm(x.flatten(0, 1), weight, eps)
        return kernels.rope(normalised.view(x.shape), positions, table)
    check_rope(x, positions, table)
    check("rms_norm: weight", weight, x.shape[2:], beside=x)
    kernels.calls.update(("rms_norm", "rope"))
    return backend(x).rope(*map(unit_stride, (x, positions, table, weight)), eps)


def attention_into(
    kernels: Kernels,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`attention`, then a copy into the engine's own buffer."""
    check("attention: out", out, (*q.shape[:2], v.shape[-1]), (q.dtype,), beside=q)
    if not (_fuses(kernels, q, "attention") and out.is_contiguous()):
        return out.copy_(kernels.attention(q, k, v, batch, scale, **options(window, sinks)))
    check_attention(q, k, v, batch, window, sinks)
    kernels.calls["attention"] += 1
    operands = map(unit_stride, (q, k, v))
    return backend(q).attention(*operands, batch, scale, out, window, unit_stride(sinks))


def _fuses(kernels: Kernels, x: Tensor, *operators: str) -> bool:
    """The fused kernels keep nothing for a backward pass."""
    return x.is_cuda and not torch.is_grad_enabled() and may_fuse(kernels, *operators)
