import pytest
import torch

from harnesses.kernels import experts, linear, squared_relu, swiglu
from tests.harnesses.kernels import checks


@pytest.fixture(params=["swiglu", "squared_relu"])
def activation(request):
    return request.param


@pytest.fixture
def inputs(randn, activation):
    probs, ids = randn(37, 6, dtype=torch.float32).softmax(-1).topk(3)
    w1 = randn(6, 58 if activation == "swiglu" else 29, 45, scale=0.2)
    return randn(37, 45), ids.int(), probs, w1, randn(6, 45, 29, scale=0.2)


def test_rows_are_independent(inputs, activation):
    checks.assert_rows_independent(
        lambda *rows: experts(*rows, *inputs[3:], activation), *inputs[:3]
    )


def test_each_slot_follows_the_rounding_sequence(inputs, activation):
    x, ids, probs, w1, w2 = inputs
    result = experts(*inputs, activation)
    for expert in range(len(w1)):
        rows, slots = torch.where(ids == expert)
        hidden, p = linear(x[rows], w1[expert]), probs[rows, slots]
        gated = activation == "swiglu"
        hidden = swiglu(*hidden.chunk(2, 1), p) if gated else squared_relu(hidden, p)
        checks.assert_same_bits(result[rows, slots], linear(hidden, w2[expert]))


def test_matches_float64(inputs, activation):
    ids = inputs[1]

    def formula(x, probs, w1, w2):
        hidden = torch.einsum("rh,rkih->rki", x, w1[ids])
        if activation == "swiglu":
            hidden = torch.nn.functional.silu(hidden[..., :29]) * hidden[..., 29:]
        else:
            hidden = hidden.relu().square()
        return torch.einsum("rki,rkhi->rkh", hidden * probs[..., None], w2[ids])

    checks.assert_matches_float64(
        lambda x, *rest: experts(x, ids, *rest, activation),
        formula,
        inputs[0],
        *inputs[2:],
        roundings=3,
    )


def test_a_rerun_gives_the_same_gradients(randn):
    probs, ids = randn(64, 16, dtype=torch.float32).softmax(-1).topk(8)
    leaves = randn(64, 128), probs, randn(16, 64, 128, scale=0.1), randn(16, 128, 32, scale=0.1)
    x, *rest = (it.requires_grad_() for it in leaves)
    grad = randn(64, 8, 128)
    first, *reruns = (torch.autograd.grad(experts(x, ids, *rest), leaves, grad) for _ in range(5))
    for rerun in reruns:
        for found, expected in zip(rerun, first, strict=True):
            checks.assert_same_bits(found, expected)


@pytest.mark.parametrize("first", [0, 2, 4])
def test_a_rank_fills_only_its_own_slots(inputs, activation, first):
    x, ids, probs, w1, w2 = inputs
    own = slice(first, first + 2)
    elsewhere = ((ids < first) | (ids >= first + 2)).unsqueeze(-1)
    expected = experts(*inputs, activation).masked_fill(elsewhere, 0)
    checks.assert_same_bits(experts(x, ids, probs, w1[own], w2[own], activation, first), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_replays_with_new_routing(inputs, activation):
    experts(*inputs, activation)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = experts(*inputs, activation)
    inputs[1].copy_(inputs[1].flip(0))
    graph.replay()
    checks.assert_same_bits(result, experts(*inputs, activation))
