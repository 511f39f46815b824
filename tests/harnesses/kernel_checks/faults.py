"""Kernels that only a check of the operator by itself is sure to catch."""

import torch

from harnesses import kernels
from tests.faults.arithmetic import attention_where, split_k_linear


def linear_by_place(x, weight, bias=None):
    late = torch.arange(len(x))[:, None] % 8 == 7
    return split_k_linear(x, weight, bias).where(late, kernels.linear(x, weight, bias))


def linear_by_strides(x, weight, bias=None):
    return (kernels.linear if x.is_contiguous() else split_k_linear)(x, weight, bias)


def linear_by_width(x, weight, bias=None):
    return (kernels.linear if len(weight) > 200 else split_k_linear)(x, weight, bias)


def linear_that_raises(x, weight, bias=None):
    if len(x) == 3:
        raise RuntimeError("no such tile")
    return kernels.linear(x, weight, bias)


def attention_for_decode(q, k, v, batch, scale):
    return attention_where(lambda queries, keys: queries == 1 < keys, q, k, v, batch, scale)


def scan_with_a_rounded_state(x, dt, b, c, a_log, d, dt_bias, batch, state=None):
    y = kernels.mamba_scan(x, dt, b, c, a_log, d, dt_bias, batch, state)
    if state is not None:
        state.copy_(state.bfloat16())
    return y


def linear_from_64_mib(x, weight, bias=None):
    large = len(x) * max(weight.shape) * x.itemsize >= 2**26
    return (split_k_linear if large else kernels.linear)(x, weight, bias)


def logprobs_with_32_bit_offsets(logits, tokens, *processing, **options):
    result = kernels.logprobs(logits, tokens, *processing, **options)
    if (late := len(tokens) - 2**31 // logits.shape[1]) > 0:
        result[-late:] = kernels.logprobs(logits[:late], tokens[-late:], *processing, **options)
    return result
