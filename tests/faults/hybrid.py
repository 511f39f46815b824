"""The mistakes that hybrids invite, as replacements for their kernels."""

import torch

from harnesses import kernels


def scan_that_reads_padding(*arguments):
    """The last request takes the rows that alignment adds for tokens of its own."""
    *inputs, batch, state = arguments
    offsets = batch.offsets.where(batch.offsets < batch.offsets[-1], len(inputs[0]))
    return kernels.mamba_scan(*inputs, kernels.StateBatch(offsets, batch.slots), state)


def scan_with_a_bf16_state(*arguments):
    result, (*_, batch, state) = kernels.mamba_scan(*arguments), arguments
    if state is not None:
        slots = slice(batch.count) if batch.slots is None else batch.slots[batch.slots >= 0]
        state[slots] = state[slots].bfloat16().float()
    return result


def conv_that_crosses_sequences(x, weight, bias, batch, state=None):
    return kernels.causal_conv(x, weight, bias, kernels.StateBatch(batch.offsets[[0, -1]]), state)


def experts_weighted_after_fc2(x, ids, probs, *rest):
    """As in ordinary inference."""
    outputs = kernels.experts(x, ids, torch.ones_like(probs), *rest)
    return (outputs * probs[..., None]).to(x.dtype)
