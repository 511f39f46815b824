"""MXFP8 in Triton has the bits of the CPU path, and on a GPU the bytes of Megatron's."""

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import Kernels, gpu
from harnesses.kernels.mxfp8 import round_to_mxfp8
from harnesses.kernels.mxfp8_linear import Mxfp8Weight
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.mxfp8_values import every_bf16, spread, stored
from tests.harnesses.kernels.test_triton import DEVICE, pytestmark, sized  # noqa: F401


def test_rounding_has_the_cpus_bits_for_every_value():
    x = every_bf16()
    assert_same_bits(gpu.round_to_mxfp8(x.to(DEVICE)), round_to_mxfp8(x))
    strided = spread(5, 192)
    assert_same_bits(
        gpu.round_to_mxfp8(strided.to(DEVICE)[:, 96:]), round_to_mxfp8(strided[:, 96:])
    )


@pytest.mark.parametrize("shape", [None, (3, 130, 160), sized((1, 32), (2, 1536, 2048))], ids=str)
def test_storage_reads_back_the_cpus_bits(shape):
    x = every_bf16() if shape is None else spread(*shape)
    tensor = stored(x.to(DEVICE))
    assert_same_bits(gpu.dequantise(tensor.data, tensor.scale), round_to_mxfp8(x))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_block_that_is_not_finite_stays_so_and_spares_its_neighbours():
    x = spread(3, 64).to(DEVICE)
    x[0, 0], x[1, 0], x[2, 0] = torch.nan, torch.inf, -torch.inf
    tensor = stored(x)
    for values in gpu.round_to_mxfp8(x), gpu.dequantise(tensor.data, tensor.scale):
        assert not values[:, :32].isfinite().any()
        assert_same_bits(values[:, 32:], round_to_mxfp8(x[:, 32:].cpu()))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1536, 2048), (2048, 768), (1856, 2688), (130, 160)], ids=str)
def test_stored_bytes_equal_megatrons(shape):
    theirs = pytest.importorskip("megatron.core.inference.quantization.mxfp8_tensor").MXFP8Tensor
    for x in spread(*shape).cuda(), torch.randn(shape, device="cuda").bfloat16():
        ours, expected = stored(x), theirs.from_bf16(x, backend="triton")
        assert torch.equal(ours.scale, expected.scale.view(torch.uint8))
        assert torch.equal(ours.data.view(torch.uint8), expected.data.view(torch.uint8))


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
