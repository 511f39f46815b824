"""MXFP8 in Triton has the bits of the CPU path, and on a GPU the bytes of Megatron's."""

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import Kernels, gpu
from harnesses.kernels.mxfp8 import Mxfp8Tensor, round_to_mxfp8
from harnesses.kernels.mxfp8_linear import Mxfp8Weight
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.mxfp8_values import every_bf16, spread, stored
from tests.harnesses.kernels.triton_setup import DEVICE, pytestmark, sized  # noqa: F401


def same_bytes(first, second):
    pairs = (first.data, second.data), (first.scale, second.scale)
    return all(torch.equal(*(it.view(torch.uint8).cpu() for it in pair)) for pair in pairs)


def stored_by_triton(x, rows=None):
    tensor = Mxfp8Tensor.zeros(x.shape, DEVICE)
    gpu.quantise(tensor.data, tensor.scale, x.to(DEVICE), rows)
    return tensor


def test_rounding_has_the_cpus_bits_for_every_value():
    x = every_bf16()
    assert_same_bits(gpu.round_to_mxfp8(x.to(DEVICE)), round_to_mxfp8(x))


@pytest.mark.parametrize("shape", [None, (3, 130, 160), sized((1, 32), (2, 1536, 2048))], ids=str)
def test_storage_has_the_cpus_bytes_and_reads_back_its_bits(shape):
    x = every_bf16() if shape is None else spread(*shape)
    tensor = stored_by_triton(x)
    assert same_bytes(tensor, stored(x))
    assert_same_bits(gpu.dequantise(tensor.data, tensor.scale), round_to_mxfp8(x))


def test_rows_go_to_the_places_that_are_given():
    x, rows = spread(130, 160), torch.arange(130) * 7 % 130
    assert same_bytes(stored_by_triton(x[rows], rows.to(DEVICE)), stored(x))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_block_that_is_not_finite_stays_so_and_spares_its_neighbours():
    x = spread(3, 64).to(DEVICE)
    x[0, 0], x[1, 0], x[2, 0] = torch.nan, torch.inf, -torch.inf
    tensor = stored_by_triton(x)
    for values in gpu.round_to_mxfp8(x), gpu.dequantise(tensor.data, tensor.scale):
        assert not values[:, :32].isfinite().any()
        assert_same_bits(values[:, 32:], round_to_mxfp8(x[:, 32:].cpu()))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1536, 2048), (2048, 768), (1856, 2688), (130, 160)], ids=str)
def test_stored_bytes_equal_megatrons(shape):
    theirs = pytest.importorskip("megatron.core.inference.quantization.mxfp8_tensor").MXFP8Tensor
    for x in spread(*shape).cuda(), torch.randn(shape, device="cuda").bfloat16():
        assert same_bytes(stored(x), theirs.from_bf16(x, backend="triton"))


@pytest.mark.gpu
def test_a_cuda_graph_of_experts_sees_new_weights_and_keeps_each_rows_bits():
    kernels, shapes = Kernels(), [(16, 1536, 2048), (16, 2048, 768)]
    x = torch.randn(300, 2048, device="cuda").bfloat16()
    probs, ids = torch.rand(300, 16, device="cuda").topk(4)
    weights = [torch.zeros(shape, device="cuda").bfloat16() for shape in shapes]
    for weight in weights:
        weight.mxfp8 = Mxfp8Weight(stored(weight))
    few = x[:3], ids[:3], probs[:3]
    kernels.experts(*few, *weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = kernels.experts(*few, *weights)

    new = [(torch.randn(shape, device="cuda") / 40).bfloat16() for shape in shapes]
    for weight, values in zip(weights, new, strict=True):
        weight.mxfp8.stored.write(values)
        values.mxfp8 = Mxfp8Weight(None)
    graph.replay()
    assert replayed.abs().sum() > 0
    assert_same_bits(replayed, kernels.experts(x, ids, probs, *new)[:3])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activation", "width", "inner"),
    [("swiglu", 2048, 768), ("squared_relu", 2688, 1856), ("swiglu", 96, 160)],
)
def test_fused_experts_read_mxfp8_and_keep_the_bits_of_their_parts(activation, width, inner):
    shapes = (8, inner * (2 if activation == "swiglu" else 1), width), (8, width, inner)
    weights = []
    for shape in shapes:
        sizes = 2.0 ** torch.randint(-12, -3, (*shape[:2], shape[2] // 32), device="cuda")
        values = torch.randn(shape, device="cuda") * sizes.repeat_interleave(32, 2)
        values[:, 5], values[:, 6] = 0, values[:, 6] * 2.0**-120
        weights.append(torch.full_like(values, torch.nan, dtype=torch.bfloat16))
        weights[-1].mxfp8 = Mxfp8Weight(stored(values.bfloat16()))
    x = torch.randn(600, width, device="cuda").bfloat16()
    probs, ids = torch.rand(600, 12, device="cuda").topk(2)
    kernels = Kernels()
    expected = kernels.experts(x, ids, probs, *weights, activation, 2)
    assert expected.isfinite().all()
    for rows in 1, 30, 70, 500:
        found = kernels.experts(x[:rows], ids[:rows], probs[:rows], *weights, activation, 2)
        assert_same_bits(found, expected[:rows])
    assert kernels.calls["grouped_linear"] == 2  # All in the first call, which has too many rows.
    assert [it.mxfp8.products for it in weights] == [5, 5]
