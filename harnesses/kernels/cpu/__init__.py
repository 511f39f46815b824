"""The CPU back end: forward passes in C, with the same bits on every CPU and thread count.

The operators have checked shapes and dtypes, and made last strides 1. The C code checks indices.
"""

import torch
from torch import Tensor

from harnesses.kernels.batch import AttentionBatch, StateBatch
from harnesses.kernels.cpu.library import call

_BAD_SEQUENCE = "a sequence lies outside x, or its slot outside the state."
_SWIGLU, _GEGLU, _CLAMPED_SWIGLU, _SIGMOID_GATE = range(4)  # As in activations.c.


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    rows, (columns, depth) = x.shape[0], weight.shape
    out = x.new_empty((rows, columns), dtype=out_dtype)
    layout = (rows, columns, depth, x.stride(0), weight.stride(0))
    dtypes = (x.dtype, x.dtype if bias is None else bias.dtype, out_dtype)
    call("matmul", out, x, weight, bias, *layout, *dtypes)
    return out


def grouped_matmul(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    rows, (experts, columns, depth) = x.shape[0], weight.shape
    out = x.new_zeros((rows, columns))
    layout = (experts, rows, columns, depth, x.stride(0), *weight.stride()[:2])
    bad_index = f"grouped_linear: offsets must not decrease, and must lie in [0, {rows}]."
    dtypes = x.dtype, x.dtype if bias is None else bias.dtype
    call("grouped_matmul", out, x, weight, offsets, bias, *layout, *dtypes, bad_index=bad_index)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    call("rms_norm", out, x, weight, *x.shape, x.stride(0), float(eps), x.dtype, weight.dtype)
    return out


def rope(x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    layout = (*x.shape, *x.stride()[:2], table.shape[0], table.stride(0))
    bad_index = f"rope: a position is outside the table's {table.shape[0]} rows."
    call("rope", out, x, positions.long(), table, *layout, x.dtype, bad_index=bad_index)
    return out


def rope_table(frequencies: Tensor, length: int, scale: float) -> Tensor:
    half = frequencies.shape[0]
    out = frequencies.new_empty((length, 2 * half))
    call("rope_table", out, frequencies, int(length), half, float(scale))
    return out


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out = q.new_zeros((*q.shape[:2], v.shape[-1]))
    tokens, heads, width = q.shape
    table = batch.block_table
    paging = (0, 0, 0) if table is None else (table.stride(0), table.shape[1], k.shape[1])
    call(
        "attention",
        out,
        *(q, q.stride(0), q.stride(1)),
        *(k, k.stride(0), k.stride(-3), k.stride(-2)),
        *(v, v.stride(0), v.stride(-3), v.stride(-2)),
        None if sinks is None else sinks.float(),
        *(batch.query_offsets, batch.key_lengths, batch.key_offsets, table, *paging),
        *(k.shape[0], batch.key_lengths.shape[0], int(batch.max_queries)),
        *(tokens, heads, k.shape[-2], width, v.shape[-1], float(scale), int(window or 0), q.dtype),
        bad_index="attention: a sequence lies outside q, k or its block table, "
        "or has more queries than max_queries.",
    )
    return out


def swiglu(gate: Tensor, up: Tensor, probs: Tensor | None) -> Tensor:
    return _gated(_SWIGLU, gate, up, probs)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return _gated(_GEGLU, gate, up, None)


def clamped_swiglu(gate: Tensor, up: Tensor, probs: Tensor | None, limit: float) -> Tensor:
    return _gated(_CLAMPED_SWIGLU, gate, up, probs, limit)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _gated(_SIGMOID_GATE, gate.expand_as(x).contiguous(), x, None)


def _gated(kind: int, gate: Tensor, up: Tensor, probs: Tensor | None, limit: float = 0.0) -> Tensor:
    out = gate.new_empty(gate.shape)
    layout = (*gate.shape, gate.stride(0), up.stride(0))
    call("gated", out, gate, up, probs, *layout, kind, limit, gate.dtype)
    return out


def squared_relu(x: Tensor, probs: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    call("squared_relu", out, x, probs, *x.shape, x.stride(0), x.dtype)
    return out


def top_experts(
    scores: Tensor, top_k: int, normalize: bool, ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, experts = scores.shape
    probs = scores.new_empty((rows, top_k), dtype=torch.float32)
    chosen = torch.empty_like(probs, dtype=torch.int32) if ids is None else ids.contiguous()
    settings = (rows, experts, int(top_k), bool(normalize), ids is not None)
    bad_index = f"route: a forced id is not one of the {experts} experts."
    call("top_experts", probs, chosen, scores.double().contiguous(), *settings, bad_index=bad_index)
    return probs, chosen


def top_sigmoids(
    scores: Tensor,
    bias: Tensor,
    top_k: int,
    normalize: bool,
    scale: float,
    ids: Tensor | None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    rows, experts = scores.shape
    probs = scores.new_empty((rows, top_k), dtype=torch.float32)
    chosen = torch.empty_like(probs, dtype=torch.int32) if ids is None else ids.contiguous()
    scratch = scores.to(torch.float64, copy=True).contiguous()
    settings = (rows, experts, int(top_k), bool(normalize), float(scale), ids is not None)
    grouping = int(groups), int(top_groups)
    bad_index = f"route: a forced id is not one of the {experts} experts."
    tensors = probs, chosen, scratch, bias.float()
    call("top_sigmoids", *tensors, *settings, *grouping, bad_index=bad_index)
    return probs, chosen


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, batch: StateBatch, state: Tensor | None
) -> Tensor:
    out = x.new_zeros(x.shape)
    layout = (0,) * 5 if state is None else (len(state), state.shape[2], *state.stride())
    call(
        "causal_conv",
        *(out, x, weight.T.float().contiguous(), None if bias is None else bias.float()),
        *(batch.offsets, batch.slots, batch.count, len(x), *weight.shape, x.stride(0), x.dtype),
        *(state, *layout, x.dtype if state is None else state.dtype),
        bad_index=f"causal_conv: {_BAD_SEQUENCE}",
    )
    return out


def mamba_scan(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a_log: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    batch: StateBatch,
    state: Tensor | None,
) -> Tensor:
    out = x.new_zeros(x.shape)
    call(
        "mamba_scan",
        *(out, x, *x.stride()[:2], dt, dt.stride(0), b, *b.stride()[:2], c, *c.stride()[:2]),
        *(a_log.float(), d.float(), dt_bias.float(), batch.offsets, batch.slots, batch.count),
        *(*x.shape, *b.shape[1:], x.dtype, state),
        *((0, 0) if state is None else (len(state), state.stride(0))),
        bad_index=f"mamba_scan: {_BAD_SEQUENCE}",
    )
    return out


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    batch: StateBatch,
    state: Tensor | None,
) -> Tensor:
    out = v.new_zeros(v.shape)
    call(
        "delta_rule",
        *(out, q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2]),
        *(a, a.stride(0), b, b.stride(0), a_log.float(), dt_bias.float()),
        *(batch.offsets, batch.slots, batch.count, *v.shape, *k.shape[1:], v.dtype, state),
        *((0, 0) if state is None else (len(state), state.stride(0))),
        bad_index=f"delta_rule: {_BAD_SEQUENCE}",
    )
    return out


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int, gate_after: bool
) -> Tensor:
    out = x.new_empty(x.shape)
    layout = (len(x), int(groups), int(x.shape[1] // groups), x.stride(0), gate.stride(0))
    call(
        "gated_rms_norm",
        out,
        x,
        gate,
        weight.float(),
        *layout,
        float(eps),
        bool(gate_after),
        x.dtype,
    )
    return out


def combine(outputs: Tensor) -> Tensor:
    out = outputs.new_empty((outputs.shape[0], outputs.shape[2]))
    call("combine", out, outputs, *outputs.shape, *outputs.stride()[:2], outputs.dtype)
    return out


def round_to_mxfp8(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    call("round_to_mxfp8", out, x, x.numel() // 32)
    return out


def quantise(data: Tensor, scale: Tensor, x: Tensor, rows: Tensor | None) -> None:
    layout = (x.shape[:-1].numel(), data.shape[-2], data.shape[-1] // 32)
    bad_index = f"MXFP8: a row is outside the matrix's {data.shape[-2]}."
    call("quantise", data, scale, x, rows, *layout, bad_index=bad_index)


def dequantise(data: Tensor, scale: Tensor) -> Tensor:
    out = data.new_empty(data.shape, dtype=torch.bfloat16)
    layout = (data.shape[:-1].numel(), data.shape[-2], data.shape[-1] // 32)
    call("dequantise", out, data, scale, *layout)
    return out


def log_softmax_at(logits: Tensor, tokens: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape[0], dtype=torch.float32)
    layout = (*logits.shape, logits.stride(0), logits.dtype)
    bad_index = f"logprobs: a token is outside the vocabulary of {logits.shape[1]}."
    call("log_softmax_at", out, logits, tokens.long(), *layout, bad_index=bad_index)
    return out


def exp(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    call("exp", out, x.contiguous(), x.numel())
    return out
