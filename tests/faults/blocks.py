"""Faults of the blocks that only some families have."""

import torch
from torch.nn import functional

from harnesses import kernels
from tests.faults.arithmetic import split_k_linear

CHUNK, EXPERTS_WIDTH = 64, 96  # Of the tiny presets.


def sinks_rescale_in_decode(q, k, v, batch, scale, window=None, sinks=None):
    """Right, but decode rounds before it takes the sink's share, as Megatron's inference does."""
    if batch.max_queries > 1:
        return kernels.attention(q, k, v, batch, scale, window, sinks)
    kept = kernels.attention(
        q.float(), k.float(), v.new_ones(v.shape).float(), batch, scale, window, sinks
    )
    return (kernels.attention(q, k, v, batch, scale, window) * kept).to(q.dtype)


def sinks_scaled(q, k, v, batch, scale, window=None, sinks=None):
    """It treats a sink as one more unscaled score."""
    return kernels.attention(q, k, v, batch, scale, window, sinks * scale)


def clamp_ignored(gate, up, probs=None, limit=7.0):
    return kernels.clamped_swiglu(gate, up, probs, limit=1e30)


def geglu_rounded_twice(gate, up):
    return functional.gelu(gate, approximate="tanh") * up


def gate_rounded_twice(x, gate):
    return x * gate.sigmoid()


def scale_of_the_latent(q, k, v, batch, scale):
    """It takes the scale from the absorbed queries' width."""
    return kernels.attention(q, k, v, batch, q.shape[-1] ** -0.5)


def latent_projection_split(x, weight, bias=None):
    return (split_k_linear if len(weight) == EXPERTS_WIDTH else kernels.linear)(x, weight, bias)


def state_rounded_at_a_chunks_end(q, k, v, a, b, a_log, dt_bias, batch, state=None):
    """A prefill of whole chunks hands over the BF16 state that it kept for the next chunk."""
    result = kernels.delta_rule(q, k, v, a, b, a_log, dt_bias, batch, state)
    if state is not None:
        lengths = batch.offsets.diff()
        slots = torch.arange(batch.count) if batch.slots is None else batch.slots
        whole = slots[(lengths > 0) & (lengths % CHUNK == 0)]
        state[whole] = state[whole].bfloat16().float()
    return result


def gate_before_the_norm(x, gate, weight, eps, groups=1, gate_after=False):
    """Mamba's order, where the delta rule has the other."""
    return kernels.gated_rms_norm(x, gate, weight, eps, groups)
