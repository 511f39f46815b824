import pytest
import torch

from harnesses import kernels
from harnesses.kernels import OPERATORS, Kernels
from tests.harnesses.kernels import checks


@pytest.fixture
def dtype():
    return torch.bfloat16


@pytest.fixture
def moe(randn, device):
    """Arguments of `experts` that leave one of four experts without rows."""
    ids = checks.int32([[0, 1], [1, 3], [0, 3]], device)
    probs = randn(3, 2, dtype=torch.float32).sigmoid()
    return randn(3, 16), ids, probs, randn(4, 16, 16), randn(4, 16, 8)


def wrapped_linear(x, weight, bias=None):
    return kernels.linear(x, weight, bias)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_replacement_is_called_and_counted(name):
    stack = Kernels({name: lambda *args, **kwargs: (args, kwargs, stack.inside)})
    assert getattr(stack, name)(1, 2, eps=3) == ((1, 2), {"eps": 3}, True)
    assert stack.calls == {name: 1}
    assert not stack.inside


def test_experts_count_their_parts(moe):
    stack = Kernels()
    moe[0].requires_grad_()  # Or a GPU would fuse them.
    checks.assert_same_bits(stack.experts(*moe), kernels.experts(*moe))
    assert stack.calls == {"experts": 1, "grouped_linear": 2, "swiglu": 1}


def test_experts_use_a_replaced_activation(moe):
    stack = Kernels({"swiglu": lambda gate, up, probs=None: torch.zeros_like(gate)})
    assert not stack.experts(*moe).any()


def test_a_replaced_linear_runs_once_for_each_expert_with_rows(moe):
    stack = Kernels({"linear": wrapped_linear})
    weight = moe[3].requires_grad_()
    results = stack.experts(*moe), kernels.experts(*moe)
    assert stack.calls["linear"] == 2 * 3
    checks.assert_same_bits(*results)
    checks.assert_same_bits(*(torch.autograd.grad(r.sum(), weight)[0] for r in results))


def test_a_replaced_grouped_linear_wins_over_a_replaced_linear(moe):
    stack = Kernels({"linear": wrapped_linear, "grouped_linear": kernels.grouped_linear})
    stack.experts(*moe)
    assert stack.calls == {"experts": 1, "grouped_linear": 2, "swiglu": 1}


@pytest.mark.parametrize(
    ("options", "calls"), [({}, 1), ({"slices": 2}, 0), ({"gather": torch.clone}, 0)]
)
def test_row_parallel_linear_uses_a_replaced_linear_only_when_unsplit(randn, options, calls):
    stack, inputs = Kernels({"linear": wrapped_linear}), (randn(3, 32), randn(5, 32), randn(5))
    expected = kernels.row_parallel_linear(*inputs, **options)
    checks.assert_same_bits(stack.row_parallel_linear(*inputs, **options), expected)
    assert stack.calls["linear"] == calls


def test_a_tracer_sees_nested_calls(moe):
    seen = []

    class Tracer(Kernels):
        def call(self, operator, /, *args, **kwargs):
            result = super().call(operator, *args, **kwargs)
            seen.append((operator, self.inside))
            return result

    Tracer().experts(*moe)
    product = ("grouped_linear", True)
    assert seen == [product, ("swiglu", True), product, ("experts", False)]


def test_an_error_leaves_the_stack():
    stack = Kernels()
    with pytest.raises(ValueError, match="linear: x has shape"):
        stack.linear(torch.ones(3), torch.ones(3))
    assert not stack.inside


def test_bad_replacements_are_refused():
    with pytest.raises(ValueError, match=r"no operator 'matmul'\. Use linear, "):
        Kernels({"matmul": wrapped_linear})
    with pytest.raises(ValueError, match="not a function"):
        Kernels({"linear": "package.module:function"})
