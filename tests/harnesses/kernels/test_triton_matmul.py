"""The Triton matmuls and experts: right against float64, and the same bits under every tile."""

import importlib
import itertools
import math

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import Kernels, gpu, swiglu
from tests.harnesses.kernels.checks import assert_same_bits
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

matmul_module = importlib.import_module("harnesses.kernels.gpu.matmul")
persistent_module = importlib.import_module("harnesses.kernels.gpu.persistent_matmul")
experts_module = importlib.import_module("harnesses.kernels.gpu.experts")
grouped_module = importlib.import_module("harnesses.kernels.gpu.grouped_matmul")


@pytest.mark.parametrize(
    ("dtype", "depth", "columns"),
    sized(
        [(HALF, 70, 41), (torch.float32, 64, 33)],
        [
            (HALF, 4096, 6144),
            (HALF, 12288, 4096),
            (HALF, 2048, 128),
            (torch.float16, 100, 515),
            (torch.float32, 2048, 128),
        ],
    ),
    ids=str,
)
def test_matmul_has_the_same_bits_under_every_tile(monkeypatch, dtype, depth, columns):
    x = random(sized(19, 1100), depth, dtype=dtype)
    weight, bias = random(columns, depth, dtype=dtype), random(columns, dtype=dtype)
    # Float32 shows the accumulator itself, where rounding to 16 bits would hide most changes.
    whole = assert_rows_independent(lambda x: gpu.matmul(x, weight, bias, torch.float32), x)
    assert_right(whole, x.double() @ weight.double().T + bias.double(), slack=10)
    assert_same_bits(gpu.matmul(x, weight, bias, dtype), whole.to(dtype))
    assert_same_bits(gpu.matmul(x, weight[5:22], bias[5:22], torch.float32), whole[:, 5:22])
    for tile in matmul_module.TILES if x.itemsize == 2 else matmul_module.FLOAT32_TILES:
        monkeypatch.setattr(matmul_module, "choose_tile", lambda *_, tile=tile: tile)
        assert_same_bits(gpu.matmul(x, weight, bias, torch.float32), whole)


@pytest.mark.parametrize(
    ("depth", "columns"), sized([(72, 40)], [(4096, 6144), (2688, 10304), (72, 40)])
)
@pytest.mark.parametrize("biased", [False, True])
def test_the_persistent_matmul_has_the_same_bits_under_every_tile(
    monkeypatch, depth, columns, biased
):
    x, weight = random(sized(19, 1100), depth + 8)[:, 8:], random(columns, depth)
    bias = random(columns) if biased else None
    expected = gpu.matmul(x, weight, bias, torch.float32).to(HALF)
    monkeypatch.delattr(matmul_module, "_matmul")
    for tile in persistent_module.TILES:
        monkeypatch.setattr(persistent_module, "choose_tile", lambda *_, tile=tile: tile)
        assert_same_bits(gpu.matmul(x, weight, bias, HALF), expected)


def test_an_empty_sum_is_zero():
    x, weight, bias = random(3, 0), random(5, 0), random(5)
    assert_same_bits(gpu.matmul(x, weight, bias, HALF), bias.expand(3, 5))
    assert_same_bits(gpu.grouped_matmul(x, weight[None], integers([0, 3])), x.new_zeros(3, 5))


def test_matmul_accumulates_in_float64_for_the_router():
    x, weight = random(37, sized(70, 2048)), random(sized(9, 128), sized(70, 2048))
    whole = assert_rows_independent(lambda x: gpu.matmul(x, weight, None, torch.float64), x)
    assert_right(whole, x.double() @ weight.double().T)


@pytest.mark.parametrize(
    ("dtype", "experts", "depth", "columns"),
    sized(
        [(HALF, 4, 70, 41), (HALF, 4, 72, 41)],  # Only the second suits the copy engine.
        [(HALF, 128, 2048, 1536), (HALF, 128, 768, 2048), (torch.float32, 5, 70, 41)],
    ),
    ids=str,
)
def test_grouped_matmul_has_the_bits_of_matmul(monkeypatch, dtype, experts, depth, columns):
    counts = itertools.islice(itertools.cycle([0, 17, 1, sized(16, 300), 0, 64, 129]), experts)
    bounds = [0, *itertools.accumulate(counts)]
    x = random(bounds[-1] + 21, depth, dtype=dtype)
    x[bounds[-1] :] = math.nan
    weight = random(experts, columns, depth, dtype=dtype)
    expected = x.new_zeros(len(x), columns)
    for expert, (start, end) in enumerate(itertools.pairwise(bounds)):
        expected[start:end] = gpu.matmul(x[start:end], weight[expert], None, dtype)
    tiles = [tile for _, tile in grouped_module.TILES]
    for tile in tiles if x.itemsize == 2 else matmul_module.FLOAT32_TILES:
        monkeypatch.setattr(grouped_module, "choose_tile", lambda *_, tile=tile: tile)
        assert_same_bits(gpu.grouped_matmul(x, weight, integers(bounds)), expected)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(("width", "inner"), sized([(24, 20), (64, 24)], [(2048, 776)]))
def test_fused_experts_have_the_bits_of_their_parts(monkeypatch, gated, width, inner):
    rows, experts = sized((9, 3), (700, 16))
    x, probs = random(rows, width), torch.rand(rows, 2, device=DEVICE)
    w1, w2 = random(experts, inner * (1 + gated), width) / 9, random(experts, width, inner) / 9
    ids = torch.randint(experts + 4, (rows, 2), device=DEVICE)  # Ours start at 2.
    expected = x.new_zeros(rows, 2, width)
    for expert in range(experts):
        row, slot = (ids == expert + 2).nonzero(as_tuple=True)
        hidden = gpu.matmul(x[row], w1[expert], None, HALF)
        if gated:
            hidden = gpu.swiglu(*hidden.chunk(2, 1), probs[row, slot])
        else:
            hidden = gpu.squared_relu(hidden, probs[row, slot])
        expected[row, slot] = gpu.matmul(hidden, w2[expert], None, HALF)
    assert 0 < expected.count_nonzero() < expected.numel()
    for _, tile in grouped_module.TILES[:: sized(2, 1)]:
        for module in experts_module, grouped_module:
            monkeypatch.setattr(module, "choose_tile", lambda *_, tile=tile: tile)
        assert_same_bits(gpu.experts(x, ids, probs, w1, w2, 2), expected)
    assert_same_bits(gpu.experts(x[:1], ids[:1], probs[:1], w1, w2, 2), expected[:1])
    assert gpu.experts(x[:0], ids[:0], probs[:0], w1, w2, 2).shape == (0, 2, width)


@pytest.mark.gpu
def test_experts_are_fused_unless_a_part_is_replaced_or_observed():
    class Observed(Kernels):
        def call(self, *arguments):
            return super().call(*arguments)

    ids, probs = integers([0, 1]).repeat(3, 1), torch.rand(3, 2, device=DEVICE)
    inputs = random(3, 64), ids, probs, random(2, 64, 64), random(2, 64, 32)
    stacks = Kernels(), Kernels({"swiglu": swiglu}), Observed()
    for stack in stacks:
        assert_same_bits(stack.experts(*inputs), gpu.experts(*inputs, 0))
    assert [stack.calls["swiglu"] for stack in stacks] == [0, 1, 1]
