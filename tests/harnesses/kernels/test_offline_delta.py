"""The delta rule compiles for Hopper to the promised arithmetic, at Qwen3.5's shapes."""

import re

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import StateBatch, gpu
from harnesses.kernels.gpu import delta_prefill
from tests.harnesses.kernels.test_triton_offline import (  # noqa: F401
    HOPPER_SHARED_MEMORY,
    blank,
    compiled,
    indices,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def kernels(request, monkeypatch):
    monkeypatch.setattr(delta_prefill, "on_hopper", lambda _: True)
    return request.getfixturevalue("compiled")


def inputs(tokens):
    keys, gates = blank(tokens, 16, 128), blank(tokens, 32)
    return keys, keys, blank(tokens, 32, 128), gates, gates, blank(32), blank(32)


@pytest.mark.parametrize(
    ("tokens", "name", "turn"), [(1, "_delta_rule", 1), (64, "delta_prefill", 8)]
)
def test_a_token_takes_four_operations_for_each_value_and_spills_none(kernels, tokens, name, turn):
    state = blank(5, 32, 128, 128, dtype=torch.float32)
    gpu.delta_rule(*inputs(tokens), StateBatch(indices(2), indices(1)), state)
    assert [it.name for it in kernels] == ["_factors", name]
    assert not re.search(r"div\.full|sqrt\.approx|lg2\.approx", kernels[0].asm["ptx"])
    # A thread has 32 values in four lanes. Each lane of the two dot products starts with a product.
    sass = kernels[1].asm["sass"]
    assert len(re.findall(r"\bFFMA\b", sass)) == turn * (3 * 32 - 2 * 4 + 1)
    assert not re.search(r"\b(LDL|STL)\b", sass)


def test_the_backward_passes_add_in_a_fixed_order(kernels):
    x, streams = blank(9, 4096), inputs(9)
    gpu.delta_rule_backward(streams[2], *streams, StateBatch(indices(2)))
    assert len(kernels) == 7 and all("wgmma" in it.asm["ptx"] for it in kernels[1:])
    gpu.gated_rms_norm_backward(x, x, x, x[0], 1e-6, 32, True)
    gpu.causal_conv_backward(x, x, blank(4096, 4), None, StateBatch(indices(2)))
    for kernel in kernels:
        assert kernel.metadata.shared <= HOPPER_SHARED_MEMORY
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"])


def test_a_narrow_group_is_normalised_within_one_warp(kernels):
    x = blank(2, 4096)
    gpu.gated_rms_norm(x, x, x[0], 1e-6, 32, True)
    assert kernels[0].metadata.shared == 0 and "div.full" not in kernels[0].asm["ptx"]
