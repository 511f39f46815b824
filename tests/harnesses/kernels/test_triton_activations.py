"""GeGLU, clamped SwiGLU, the sigmoid gate and the experts' biases in Triton."""

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import Kernels, gpu
from harnesses.kernels.mxfp8_linear import Mxfp8Weight
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.mxfp8_values import stored
from tests.harnesses.kernels.test_biased_experts import biased, in_halves
from tests.harnesses.kernels.test_gated_activations import clamped, gated, gelu_times
from tests.harnesses.kernels.test_triton_backward import assert_gradients
from tests.harnesses.kernels.test_triton_matmul import experts_module, grouped_module
from tests.harnesses.kernels.triton_setup import (  # noqa: F401
    DEVICE,
    HALF,
    assert_right,
    assert_rows_independent,
    integers,
    interpreter_like_hardware,
    pytestmark,
    random,
    seeded,
    sized,
)


@pytest.mark.parametrize("name", ["geglu", "clamped_swiglu", "sigmoid_gate", "one gate"])
def test_values_and_gradients_match_float64(name):
    grad, first, second = (3 * random(7, 3 * sized(260, 2880))).chunk(3, -1)
    operator, formula, inputs, options = {
        "geglu": (name, gelu_times, (first, second), ()),
        "clamped_swiglu": (name, clamped, (first, second, torch.rand(7, device=DEVICE)), (2.3,)),
        "sigmoid_gate": (name, gated, (first, second), ()),
        "one gate": ("sigmoid_gate", gated, (first, second[:, :1]), ()),
    }[name]
    result = assert_rows_independent(lambda *it: getattr(gpu, operator)(*it, *options), *inputs)
    assert_right(result, formula(*(it.double() for it in inputs), *options))
    found = getattr(gpu, f"{operator}_backward")(grad, *inputs, *options)
    assert_gradients(found, lambda *it: formula(*it, *options), grad, *inputs)


@pytest.mark.parametrize("activation", ["clamped_swiglu", "swiglu", "squared_relu"])
@pytest.mark.parametrize(("width", "inner"), sized([(24, 20), (64, 40)], [(2880, 2880), (72, 40)]))
def test_fused_experts_with_biases_have_the_bits_of_their_parts(
    monkeypatch, activation, width, inner
):
    (rows, count), columns = sized((7, 2), (700, 8)), inner * (1 + (activation != "squared_relu"))
    x, probs = random(rows, width), torch.rand(rows, 2, device=DEVICE)
    w1, w2 = random(count, columns, width) / 9, random(count, width, inner) / 9
    b1, b2 = random(count, columns), random(count, width)
    ids = torch.randint(count + 2, (rows, 2), device=DEVICE)  # Ours start at 1.
    limit = 1.5 if activation == "clamped_swiglu" else None
    expected = x.new_zeros(rows, 2, width)
    for expert in range(count):
        row, slot = (ids == expert + 1).nonzero(as_tuple=True)
        hidden, p = gpu.matmul(x[row], w1[expert], b1[expert], HALF), probs[row, slot]
        if limit:
            gate, up = (hidden[:, part::2].contiguous() for part in (0, 1))
            hidden = gpu.clamped_swiglu(gate, up, p, limit)
        else:
            hidden = getattr(gpu, activation)(*hidden.split(inner, 1), p)
        product = gpu.matmul(hidden, w2[expert], None, HALF)
        expected[row, slot] = (product.float() + p[:, None] * b2[expert].float()).to(HALF)
    assert 0 < expected.count_nonzero() < expected.numel()
    layouts = [(w1, b1, bool(limit))] + [(in_halves(w1), in_halves(b1), False)] * bool(limit)
    for _, tile in grouped_module.TILES[:: sized(2, 1)]:
        for module in experts_module, grouped_module:
            monkeypatch.setattr(module, "choose_tile", lambda *_, tile=tile: tile)
        for first, bias, interleaved in layouts:
            found = gpu.experts(x, ids, probs, first, w2, 1, None, bias, b2, limit, interleaved)
            assert_same_bits(found, expected)


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("depth", sized([24], [24, 2880]))
def test_grouped_matmul_adds_its_bias_as_matmul_does(dtype, depth):
    x, weight, bias = (random(*it, dtype=dtype) for it in [(9, depth), (3, 41, depth), (3, 41)])
    parts = [gpu.matmul(x[a:b], weight[e], bias[e], dtype) for e, a, b in [(0, 0, 2), (2, 2, 7)]]
    found = gpu.grouped_matmul(x, weight, integers([0, 2, 2, 7]), bias)
    assert_same_bits(found, torch.cat([*parts, x.new_zeros(2, 41)]))


def test_the_router_takes_22_of_512():
    scores, bias = random(sized(1, 70), 512, dtype=torch.float32), torch.rand(512, device=DEVICE)
    probs, ids = gpu.top_sigmoids(scores, bias, 22, True, 5.0, None)
    best = (scores.double().sigmoid() + bias).topk(22).indices.sort().values
    assert_same_bits(ids, best.int())
    shares = scores.double().sigmoid().gather(1, best)
    assert_right(probs, 5 * shares / shares.sum(1, keepdim=True))


@pytest.mark.gpu
def test_fused_experts_take_22_of_512():
    probs, ids = torch.rand(300, 512, device=DEVICE).topk(22)
    inputs = random(300, 128), ids, probs, random(512, 96, 128), random(512, 128, 96)
    fused, unfused = Kernels(), Kernels({"squared_relu": Kernels().squared_relu})
    assert_same_bits(*(it.experts(*inputs, "squared_relu") for it in (fused, unfused)))
    assert [it.calls["grouped_linear"] for it in (fused, unfused)] == [0, 2]


@pytest.mark.gpu
def test_fused_experts_with_biases_read_mxfp8():
    weights = random(4, 5760, 2880) / 50, random(4, 2880, 2880) / 50
    for weight in weights:
        weight.mxfp8 = Mxfp8Weight(stored(weight))
    rest = *weights, random(4, 5760), random(4, 2880)
    x, (probs, ids) = random(300, 2880), torch.rand(300, 4, device=DEVICE).topk(2)
    stack = Kernels()
    expected = biased(x, ids, probs, *rest, operator=stack.experts)
    for rows in 1, 30, 200:
        found = biased(x[:rows], ids[:rows], probs[:rows], *rest, operator=stack.experts)
        assert_same_bits(found, expected[:rows])
    assert stack.calls["grouped_linear"] == 2  # All in the first call, which has too many rows.
