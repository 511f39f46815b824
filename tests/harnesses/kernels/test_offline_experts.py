"""The gated activations and the experts' biases compile for Hopper to the promised arithmetic."""

import re

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import gpu
from harnesses.kernels.mxfp8 import Mxfp8Tensor
from tests.harnesses.kernels.test_triton_offline import (  # noqa: F401
    HOPPER_SHARED_MEMORY,
    blank,
    compiled,
    indices,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiled")]
WIDTH = 2880


def assert_compiled(request, count, wanted, forbidden=r"div\.full|\b(atom|red)\."):
    kernels = [
        it for it in request.getfixturevalue("compiled") if it.name not in ("_round", "_sort_slots")
    ]
    assert len(kernels) == count
    for kernel in kernels:
        assert kernel.metadata.shared <= HOPPER_SHARED_MEMORY
        assert re.search(wanted, kernel.asm["ptx"]) and not re.search(forbidden, kernel.asm["ptx"])


def routed(rows, top_k=4):
    return blank(rows, WIDTH), indices(rows, top_k), blank(rows, top_k, dtype=torch.float32)


def test_activations_divide_exactly(request):
    x, probs = blank(2, WIDTH), blank(2, dtype=torch.float32)
    gpu.geglu(x, x)
    gpu.clamped_swiglu(x, x, probs, 7.0)
    gpu.sigmoid_gate(x, x[:, :1])
    assert_compiled(request, 3, r"div\.rn")


def test_their_backward_passes_add_in_a_fixed_order(request):
    x, probs = blank(2, WIDTH), blank(2, dtype=torch.float32)
    gpu.geglu_backward(x, x, x)
    gpu.clamped_swiglu_backward(x, x, x, probs, 7.0)
    gpu.sigmoid_gate_backward(x, x, x)
    gpu.sigmoid_gate_backward(x, x, x[:, :1])
    assert_compiled(request, 4, r"\.f32", r"\b(atom|red)\.")


def test_experts_with_biases(request):
    weights = blank(4, 2 * WIDTH, WIDTH), blank(4, WIDTH, WIDTH)
    for rows in 1, 16, 64, 512:  # One for each tile.
        gpu.experts(
            *routed(rows), *weights, 0, None, blank(4, 2 * WIDTH), blank(4, WIDTH), 7.0, True
        )
    assert_compiled(request, 8, "mma")


def test_mxfp8_experts_with_biases_avoid_the_instruction_that_shuffles_k(request):
    first, second = (Mxfp8Tensor.zeros((4, rows, WIDTH), "cpu") for rows in (2 * WIDTH, WIDTH))
    weights = first.data, second.data, 0, (first.scale, second.scale)
    for rows in 1, 16, 64:
        gpu.experts(*routed(rows), *weights, blank(4, 2 * WIDTH), blank(4, WIDTH), 7.0, True)
    assert_compiled(request, 6, "wgmma", r"mma\.sync")


def test_a_router_with_a_bias_and_one_of_512_experts(request):
    for dtype in torch.float32, torch.float64:
        gpu.matmul(blank(2, WIDTH), blank(32, WIDTH), blank(32), dtype)
    gpu.top_sigmoids(blank(2, 512, dtype=torch.float32), blank(512), 22, True, 5.0, None)
    gpu.experts(*routed(2, 22), blank(512, 16, WIDTH), blank(512, WIDTH, 16), 0)
    assert_compiled(request, 5, r"mma|div\.rn")
