import pytest
import torch

from harnesses import kernels as built_in
from harnesses.kernels import Kernels
from harnesses.kernels.mxfp8 import round_to_mxfp8
from harnesses.kernels.mxfp8_linear import Mxfp8Weight
from harnesses.precision.reference import by_definition
from tests.harnesses.kernels.checks import assert_rows_independent, assert_same_bits, int32
from tests.harnesses.kernels.mxfp8_values import every_bf16, spread, stored


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).bfloat16()


def in_mxfp8(values, stores):
    """A stored weight's own memory is NaN, so that only its storage can give a result."""
    weight = (torch.full_like(values, torch.nan) if stores else values.clone()).requires_grad_()
    weight.mxfp8 = Mxfp8Weight(stored(values) if stores else None)
    return weight


def test_rounding_follows_the_definition_for_every_value():
    x = every_bf16()
    rounded = round_to_mxfp8(x)
    assert_same_bits(rounded, by_definition(x))
    assert_same_bits(round_to_mxfp8(rounded), rounded)


def test_a_scale_is_the_least_power_of_two_that_brings_its_block_within_448():
    x = torch.zeros(6, 32)
    x[:, 7] = torch.tensor([448, -450, 1, 0, torch.inf, torch.nan])
    assert stored(x.bfloat16()).scale[:96:16].tolist() == [127, 128, 119, 0, 255, 255]
    assert not round_to_mxfp8(x.bfloat16())[4:].isfinite().any()


def test_scales_lie_in_megatrons_canonical_layout():
    x = spread(2, 130, 160)
    row, column = torch.arange(130)[:, None], torch.arange(5)
    places = (row // 128 * 2 + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    expected = torch.zeros(2, 256 * 8, dtype=torch.uint8)
    blocks = x.double().unflatten(-1, (5, 32))
    exponents = (blocks.abs().amax(-1) / 448).log2().ceil().clamp(min=-127)
    expected[:, places] = (exponents + 127).byte()
    data = (blocks / exponents.exp2()[..., None]).flatten(-2).float().to(torch.float8_e4m3fn)
    tensor = stored(x)
    assert tensor.data.dtype == torch.float8_e4m3fn and torch.equal(tensor.scale, expected)
    assert torch.equal(tensor.data.view(torch.uint8), data.view(torch.uint8))
    assert_same_bits(tensor.read(), round_to_mxfp8(x))


def test_writing_some_rows_of_one_expert_is_in_place_and_leaves_the_others():
    x = spread(2, 130, 160)
    tensor = stored(x)
    data, scale = tensor.data, tensor.scale
    x[1, 100:] = normal(30, 160)
    tensor[1].write(x[1, 100:], torch.arange(100, 130))
    assert torch.equal(scale, stored(x).scale)
    assert torch.equal(data.view(torch.uint8), stored(x).data.view(torch.uint8))


def test_inputs_that_mxfp8_cannot_hold_are_refused():
    with pytest.raises(ValueError, match="multiples of 32, not K=48"):
        round_to_mxfp8(normal(2, 48))
    with pytest.raises(ValueError, match=r"Expected torch\.bfloat16"):
        round_to_mxfp8(torch.zeros(2, 32))
    with pytest.raises(ValueError, match="outside the matrix"):
        stored(normal(2, 32)).write(normal(1, 32), torch.tensor([2]))


PRODUCTS = {
    "linear": ((40, 128), ()),
    "row_parallel_linear": ((40, 128), (None, 2)),
    "grouped_linear": ((3, 40, 128), (int32([0, 5, 5, 20]),)),
}


@pytest.mark.parametrize("replaced", [{}, {"linear": built_in.linear}], ids=["fused", "unfused"])
@pytest.mark.parametrize("stores", [True, False], ids=["stored", "bf16"])
@pytest.mark.parametrize("operator", PRODUCTS)
def test_a_product_and_its_gradients_are_those_of_the_rounded_operands(operator, stores, replaced):
    shape, rest = PRODUCTS[operator]
    x, values = normal(20, 128) / 3, normal(*shape)
    operands = x.clone().requires_grad_(), in_mxfp8(values, stores)
    rounded = [by_definition(it).requires_grad_() for it in (x, values)]
    result = Kernels(replaced).call(operator, *operands, *rest)
    expected = getattr(built_in, operator)(*rounded, *rest)
    assert_same_bits(result, expected)
    assert not torch.equal(result, getattr(built_in, operator)(x, values, *rest))
    gradients = (
        torch.autograd.grad(y.sum(), of) for y, of in [(result, operands), (expected, rounded)]
    )
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("slices", [1, 2])
def test_a_row_of_quantised_experts_depends_on_that_row_alone(slices):
    weights = [in_mxfp8(normal(*shape) / 8, True) for shape in [(4, 128, 96), (4, 96, 64)]]
    probs, ids = normal(40, 4).float().softmax(-1).topk(2)

    def run(*rows):
        return Kernels().experts(*rows, *weights, slices=slices)

    assert_rows_independent(run, normal(40, 96), ids, probs)
    assert all(weight.mxfp8.products for weight in weights)
