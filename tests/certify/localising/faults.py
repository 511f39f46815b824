"""Faults that are coarse enough to show in the fewest tokens, and engines that resist tracing."""

import os

import torch

from harnesses import kernels
from harnesses.transformers import TransformersHarness
from tests.faults.arithmetic import attention_where, norm_rounded_twice

FIXED = "CERTIFY_TEST_FIXED"  # Stands for an edit of the kernel's source.


def norm_from_300_rows(x, weight, eps):
    strays = len(x) >= 300 and FIXED not in os.environ
    return (norm_rounded_twice if strays else kernels.rms_norm)(x, weight, eps)


def down_proj_up_to_20_rows(x, weight, bias=None):
    if len(x) > 20 or weight.shape != (192, 448):
        return kernels.linear(x, weight, bias)
    halves = zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)
    return sum(kernels.linear(*half) for half in halves)


def attention_decoding_from_70_keys(q, k, v, batch, scale):
    usual = kernels.attention(q, k, v, batch, scale)
    other = attention_where(lambda new, keys: new == 1 and keys >= 70, q, k, v, batch, scale * 1.01)
    strays = (batch.query_offsets.diff() == 1) & (batch.key_lengths >= 70)
    return other.where(strays.repeat_interleave(batch.query_offsets.diff())[:, None, None], usual)


class Shy(TransformersHarness):
    """Like a fused path that steps aside for hooks."""

    def load(self, beside=None):
        super().load(beside)
        norm = self.network.model.norm
        usual = norm.forward

        def forward(x):
            return usual(x) if norm._forward_hooks else usual(x).to(torch.float8_e4m3fn).to(x.dtype)

        norm.forward = forward


class Opaque(TransformersHarness):
    def trace(self, *arguments):
        return None
