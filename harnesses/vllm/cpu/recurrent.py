"""The convolutions and scans of vLLM's compiled CPU library, in PyTorch, under vLLM's own names.

They let `stock` run a hybrid. Request i has the rows `offsets[i]:offsets[i + 1]`.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus


def causal_conv1d_fwd_cpu(
    x: Tensor, weight: Tensor, silu_activation: bool, is_weight_packed: bool, **same: Any
) -> Tensor:
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_fn_cpu

    activation = "silu" if silu_activation else None
    return causal_conv1d_fn_cpu(x, weight.flatten(1), activation=activation, **same)


def causal_conv1d_update_cpu(
    x: Tensor, conv_state_indices: Tensor, num_accepted_tokens: Any = None, **same: Any
) -> Tensor:
    return causal_conv1d_fwd_cpu(
        x.T,
        query_start_loc=torch.arange(len(x) + 1),
        cache_indices=conv_state_indices,
        has_initial_state=torch.ones(len(x), dtype=torch.bool),
        **same,
    ).T.contiguous()


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    *one_row_each: Any,
) -> Tensor:
    same = {"conv_states": states, "weight": weight, "bias": bias, "is_weight_packed": False}
    return causal_conv1d_update_cpu(x, slots.flatten(), silu_activation=bool(activation), **same)


def fused_gdn_gating_cpu(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    return (-A_log.float().exp() * softplus(a.float() + dt_bias))[None], b.sigmoid()[None]


def chunk_gated_delta_rule_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,  # [slots, heads, keys, values]
    cu_seqlens: Tensor,
    initial_state_indices: Tensor,
    **flags: bool,
) -> tuple[Tensor, Tensor]:
    def unit(rows: Tensor) -> Tensor:
        rows = rows[0].float().repeat_interleave(value.shape[2] // rows.shape[2], 1)
        return rows * (rows.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    q, k, decay = unit(query) * query.shape[-1] ** -0.5, unit(key), g[0].exp()
    output = torch.empty_like(value)
    for slot, rows in zip(initial_state_indices.tolist(), _requests(cu_seqlens), strict=True):
        state = initial_state[slot].float()
        for row in rows:
            state = state * decay[row, :, None, None]
            error = (value[0, row, :, None] - k[row, :, None] @ state) * beta[0, row, :, None, None]
            state = state + k[row, :, :, None] * error
            output[0, row] = (q[row, :, None] @ state)[:, 0]
        initial_state[slot] = state
    return output, initial_state


def fused_sigmoid_gating_delta_rule_update_cpu(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    **same: Any,
) -> Tensor:
    gates = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    output, _ = chunk_gated_delta_rule_cpu(q, k, v, *gates, initial_state_source, **same)
    return output.transpose(0, 1)


def mamba_chunk_scan_fwd_cpu(
    output: Tensor,
    states: Tensor,  # [requests, heads, channels, state]
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    no_gate: None,
    offsets: Tensor,
) -> None:
    B, C = (it.float().repeat_interleave(x.shape[1] // it.shape[1], 1) for it in (B, C))
    decay, inputs = (dt * A).exp()[..., None, None], (x * dt[..., None])[..., None]
    for state, rows in zip(states, _requests(offsets), strict=True):
        for row in rows:
            state.mul_(decay[row]).add_(inputs[row] * B[row, :, None])
            output[row] = (state @ C[row, :, :, None])[..., 0] + D[:, None] * x[row]


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    no_gate: None,
    dt_bias: Tensor,
    dt_softplus: bool,
    slots: Tensor,
    targets: Tensor | None,
    null_slot: int,
    output: Tensor,
    *one_row_each: Any,
) -> None:
    """vLLM has repeated each head's `dt`, `A` and `D` over its channels."""
    steps = dt[..., 0].float() + dt_bias[:, 0]
    held = states[slots.flatten()].float()
    rates = softplus(steps) if dt_softplus else steps, A[:, 0, 0]
    offsets = torch.arange(len(x) + 1)
    mamba_chunk_scan_fwd_cpu(output, held, x, *rates, B, C, D[:, 0].float(), no_gate, offsets)
    states[(slots if targets is None else targets).flatten()] = held.to(states.dtype)


def _requests(offsets: Tensor) -> list[range]:
    return [range(*ends) for ends in pairwise(offsets.tolist())]


OPERATORS: tuple[Callable[..., Any], ...] = (
    causal_conv1d_fwd_cpu,
    causal_conv1d_update_cpu,
    causal_conv1d_update_cpu_vec,
    fused_gdn_gating_cpu,
    chunk_gated_delta_rule_cpu,
    fused_sigmoid_gating_delta_rule_update_cpu,
    mamba_chunk_scan_fwd_cpu,
    selective_state_update_cpu,
)
