import pytest
import torch

from harnesses.kernels import StateBatch, causal_conv
from tests.harnesses.kernels import checks, recurrent
from tests.harnesses.kernels.recurrent import packed

LENGTHS = [1, 150, 2, 40]


@pytest.fixture
def inputs(randn):
    return randn(sum(LENGTHS), 531), randn(531, 4), randn(531)


@pytest.mark.parametrize(("kept", "wide", "seed"), [(3, False, 0), (4, False, 1), (4, True, 2)])
def test_any_schedule_gives_the_same_bits(inputs, kept, wide, seed):
    x, weight, bias = inputs
    state = x.new_empty((8, kept, 531), dtype=torch.float32 if wide else None).mT
    recurrent.assert_any_schedule_gives_the_same_bits(
        lambda x, *rest: causal_conv(x, weight, bias, *rest), [x], LENGTHS, state, seed
    )


@pytest.mark.parametrize("biased", [True, False])
def test_matches_float64(inputs, device, biased):
    def formula(x, weight, bias=None):
        return recurrent.conv_formula(x, weight, bias)

    checks.assert_matches_float64(
        lambda x, weight, bias=None: causal_conv(x, weight, bias, packed(LENGTHS, device)),
        recurrent.each_sequence(formula, LENGTHS, 1),
        *inputs[: 2 + biased],
    )


def test_layout_is_ignored(inputs, device):
    checks.assert_layout_ignored(lambda *it: causal_conv(*it, packed(LENGTHS, device)), *inputs)


def test_the_state_holds_the_last_inputs_oldest_first(inputs, device):
    x, state = inputs[0], inputs[0].new_zeros((1, 531, 4))
    causal_conv(*inputs, packed([len(x)], device), state)
    checks.assert_same_bits(state[0], x[-4:].T)


def test_only_a_state_of_zeros_has_a_backward_pass(inputs, device):
    x, state = inputs[0].requires_grad_(), inputs[0].new_zeros((4, 531, 3))
    results = [causal_conv(*inputs, packed(LENGTHS, device), it) for it in (None, state, state)]
    checks.assert_same_bits(*(torch.autograd.grad(it.sum(), x)[0] for it in results[:2]))
    with pytest.raises(ValueError, match="cached state has no backward pass"):
        results[2].sum().backward()


@pytest.mark.parametrize(
    ("batch", "state", "message"),
    [
        (packed([3]), torch.zeros(1, 5, 3).bfloat16(), "state is torch.bfloat16"),
        (packed([3]), torch.zeros(1, 5, 2), "keeps 2 inputs"),
        (packed([1, 2]), torch.zeros(1, 5, 3), "2 sequences, but 1 slots"),
        (packed([3], slots=[1]), torch.zeros(1, 5, 3), "its slot outside"),
        (packed([4]), None, "lies outside x"),
        (StateBatch(checks.int32([2, 1])), None, "lies outside x"),
    ],
)
def test_bad_layouts_are_refused(batch, state, message):
    with pytest.raises(ValueError, match=message):
        causal_conv(torch.ones(3, 5), torch.ones(5, 4), None, batch, state)
