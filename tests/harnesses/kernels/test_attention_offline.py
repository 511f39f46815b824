"""Attention with sinks and wide heads compiles for Hopper, and fits its shared memory."""

import re

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import AttentionBatch, gpu
from harnesses.kernels.gpu import attention_prefill
from tests.harnesses.kernels.test_triton_offline import (  # noqa: F401
    HOPPER_SHARED_MEMORY,
    blank,
    compiled,
    hopper,
    indices,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "v_width", "sunk"),
    [(64, 8, 64, 64, True), (128, 1, 576, 512, False), (16, 2, 256, 256, False)],
)
def test_each_pass_fits(hopper, monkeypatch, heads, kv_heads, width, v_width, sunk):  # noqa: F811
    q, k, out = blank(64, heads, width), blank(64, kv_heads, width), blank(64, heads, v_width)
    v, sinks = blank(64, kv_heads, v_width), blank(heads) if sunk else None
    layout, cache = (indices(2), indices(1)), k.unflatten(0, (4, 16))
    paged, packed = AttentionBatch(*layout, 1, None, indices(1, 64)), (*layout, 64, indices(1))
    gpu.attention(q[:1], cache, cache[..., :v_width], paged, 0.1, sinks=sinks)
    gpu.attention(q, k, k[..., :v_width], AttentionBatch(*packed), 0.1, sinks=sinks)
    specialised = hopper.pop()
    monkeypatch.setattr(attention_prefill, "suits", lambda *_: False)
    gpu.attention(q, k, v, AttentionBatch(*packed), 0.1, sinks=sinks)
    gpu.attention_backward(out, q, k, v, AttentionBatch(*packed), 0.1, out, sinks=sinks)
    forward = ["_attention", "_merge_spans", "_attention"]
    assert [it.name for it in hopper] == [*forward, "_query_gradients", "_key_gradients"]
    assert all(it.metadata.shared <= HOPPER_SHARED_MEMORY for it in [*hopper, specialised])
    assert not any(re.search(r"atom\.|div\.full", it.asm["ptx"]) for it in hopper[:3])
    (claim,) = re.findall(r"atom\.\S+|div\.full", specialised.asm["ptx"])  # Of the next tile.
    assert specialised.name == "_attention_prefill" and claim.endswith(".add.u32")


def test_values_within_the_keys_are_loaded_once(compiled):  # noqa: F811
    q, k = blank(64, 16, 576), blank(64, 1, 576)
    for v in k[..., :512], torch.empty_like(k)[..., :512]:
        gpu.attention(q, k, v, AttentionBatch(indices(2), indices(1), 64, indices(1)), 0.1)
    view, copy = (it.metadata.shared for it in compiled)
    assert view + 64 * 512 * 2 <= copy
