"""The Triton kernels that work on one row at a time: right, and the same bits in any batch."""

import math

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import gpu
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.triton_setup import (  # noqa: F401
    DEVICE,
    HALF,
    assert_right,
    assert_rows_independent,
    integers,
    interpreter_like_hardware,
    misaligned,
    pytestmark,
    random,
    seeded,
    sized,
)


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("width", sized([70], [128, 577, 2048, 4096]))
def test_rms_norm(dtype, width):
    x, weight = random(sized(19, 3000), width, dtype=dtype), random(width, dtype=dtype)
    whole = assert_rows_independent(lambda x: gpu.rms_norm(x, weight, 1e-3), x)
    assert_right(whole, torch.rms_norm(x.double(), [width], weight.double(), 1e-3))


@pytest.mark.parametrize(("dtype", "width"), [(HALF, 128), (torch.float32, 48)], ids=str)
def test_rope_rounds_each_product(dtype, width):
    x, table = random(9, 3, width, dtype=dtype), random(50, width, dtype=torch.float32)
    positions = torch.randint(50, (9,), device=DEVICE)
    whole = assert_rows_independent(lambda x, at: gpu.rope(x, at, table), x, positions)
    (low, high), (cos, sin) = x.float().chunk(2, -1), table[positions, None].chunk(2, -1)
    expected = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
    assert_same_bits(whole, expected.to(dtype))
    assert gpu.rope(x[:2], integers([-1, 50]), table).isnan().all()


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("width", sized([70], [128, 2048, 4096, 4098]))
def test_a_fused_norm_has_the_bits_of_its_parts(dtype, width):
    rows, weight = sized(7, 1000), random(width, dtype=dtype)
    x, residual = (random(rows, width, dtype=dtype) for _ in range(2))
    for layout in torch.clone, misaligned:
        y, total = gpu.add_rms_norm(layout(x), layout(residual), weight, 1e-3)
        assert_same_bits(total, x + residual)
        assert_same_bits(y, gpu.rms_norm(x + residual, weight, 1e-3))


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("width", sized([16], [16, 128, 256]))
def test_a_fused_rope_has_the_bits_of_its_parts(dtype, width):
    rows, weight = sized(7, 3000), random(width, dtype=dtype)
    x = random(rows, 7, width, dtype=dtype)[:, 1:6]  # As queries lie beside their keys.
    table = random(50, width, dtype=torch.float32)
    positions = torch.randint(50, (rows,), device=DEVICE)
    whole = assert_rows_independent(
        lambda x, at: gpu.rope(x, at, table, weight, 1e-3), x, positions
    )
    normalised = gpu.rms_norm(x.flatten(0, 1), weight, 1e-3).view(x.shape)
    assert_same_bits(whole, gpu.rope(normalised, positions, table))


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_activations(dtype):
    gate, up = (3 * random(9, sized(600, 1536), dtype=dtype)).chunk(2, -1)
    probs = torch.rand(9, device=DEVICE)
    gated = torch.nn.functional.silu(gate.double()) * up.double()
    assert_right(assert_rows_independent(gpu.swiglu, gate, up, probs), gated * probs[:, None])
    assert_right(gpu.swiglu(gate, up, None), gated)
    squared = assert_rows_independent(gpu.squared_relu, gate, probs)
    assert_same_bits(squared, (gate.float().relu().square() * probs[:, None]).to(dtype))
    assert gpu.squared_relu(gate * math.nan, None).isnan().all()


def test_exp_is_accurate_over_its_whole_range():
    x = torch.linspace(-87, 88.7, 5001, device=DEVICE)
    assert (gpu.exp(x) / x.double().exp() - 1).abs().max() < 4e-7
    edges = torch.tensor([-math.inf, -200, -100, 0, 89, math.inf], device=DEVICE)
    assert_same_bits(gpu.exp(edges), edges.double().exp().float())
    assert gpu.exp(edges * math.nan).isnan().all()


def test_combine_sums_in_float64():
    outputs = random(7, 8, sized(70, 2048))
    outputs[:, 0], outputs[:, -1] = 2.0**15, -(2.0**15)
    expected = sum(outputs.double().unbind(1)).float().to(HALF)
    assert_same_bits(assert_rows_independent(gpu.combine, outputs), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("experts", "top_k"), sized([(7, 3)], [(128, 8), (7, 3), (4, 1)]))
def test_top_experts(dtype, experts, top_k):
    scores = random(7, experts, dtype=dtype).mul(2).round()  # with many ties
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    ids = best.sort().values
    shares = scores.double().softmax(1).gather(1, ids)
    assert_same_bits(gpu.top_experts(scores, top_k, True, None)[1], ids.int())
    assert_right(gpu.top_experts(scores, top_k, False, None)[0], shares)
    whole = assert_rows_independent(lambda x: gpu.top_experts(x, top_k, True, None)[0], scores)
    assert_right(whole, shares / shares.sum(1, keepdim=True))
    assert_same_bits(gpu.top_experts(scores, top_k, True, best)[0], whole)
    assert_same_bits(gpu.top_experts(-scores, top_k, True, best)[1], ids.int())
    unlikely = scores[:1].scatter(1, best[:1], scores.gather(1, best[:1]) - 1000)
    assert_same_bits(gpu.top_experts(unlikely, top_k, True, best[:1])[0], whole[:1])
    probs, ids = gpu.top_experts(scores[:1] * math.nan, top_k, True, None)
    assert probs.isnan().all()
    assert ids.tolist() == [list(range(top_k))]


@pytest.mark.parametrize("vocabulary", sized([4099], [49_155, 151_936, 262_144]))
def test_log_softmax_at(vocabulary):
    logits = 4 * random(sized(6, 300), vocabulary)
    logits[1, :4096] = -math.inf
    tokens = torch.randint(4096, vocabulary, (len(logits),), device=DEVICE)
    whole = assert_rows_independent(gpu.log_softmax_at, logits, tokens)
    assert_right(whole, logits.double().log_softmax(1).gather(1, tokens[:, None])[:, 0])
    assert_same_bits(gpu.log_softmax_at(logits.float(), tokens), whole)
    logits[:2, 7] = math.nan
    tokens[2], tokens[3] = vocabulary, 7
    logits[3, 7] = -math.inf
    result = gpu.log_softmax_at(logits[:4], tokens[:4])
    assert result[:3].isnan().all()
    assert result[3] == -math.inf
