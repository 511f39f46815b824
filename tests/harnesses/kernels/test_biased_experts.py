"""The biases of `route`, `grouped_linear` and `experts`, and GPT-OSS's activation between them."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from harnesses import kernels
from harnesses.kernels import Kernels, clamped_swiglu, experts, grouped_linear, linear, route
from harnesses.kernels.mxfp8 import round_to_mxfp8
from harnesses.kernels.mxfp8_linear import Mxfp8Weight
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.checks import assert_same_bits, int32
from tests.harnesses.kernels.test_gated_activations import clamped

LIMIT = 1.5
OFFSETS = [0, 0, 1, 40, 40, 57]


@pytest.mark.parametrize("scores", [torch.float32, torch.float64], ids=str)
def test_a_routers_bias_chooses_and_weighs(randn, scores):
    x, weight, bias = inputs = randn(70, 203), randn(13, 203, scale=0.1), randn(13)
    router = partial(route, top_k=3, dtype=scores)
    ids = router(x, weight, bias=bias)[1]
    best = functional.linear(*(it.double() for it in inputs)).topk(3).indices
    assert_same_bits(ids, best.sort().values.int())
    assert not torch.equal(ids, router(x, weight)[1])
    checks.assert_matches_float64(
        lambda x, weight, bias: router(x, weight, bias=bias)[0],
        lambda *leaves: functional.linear(*leaves).gather(1, ids.long()).softmax(-1),
        *inputs,
    )
    checks.assert_rows_independent(lambda rows: torch.cat(router(rows, weight, bias=bias), 1), x)


def test_a_routers_bias_is_added_in_the_scores_dtype(device):
    x, weight = torch.ones(1, 1, device=device), torch.ones(2, 1, device=device)
    bias = torch.tensor([0, 2.0**-30], device=device)
    assert route(x, weight, 1, bias=bias)[1].item() == 0
    assert route(x, weight, 1, dtype=torch.float64, bias=bias)[1].item() == 1


def test_grouped_linear_adds_its_bias_as_linear_does(randn, device):
    inputs = randn(63, 203), randn(5, 67, 203), randn(5, 67, scale=9)

    def by_expert(matmul, x, weight, bias):
        parts = [matmul(x[a:b], weight[e], bias[e]) for e, (a, b) in enumerate(pairwise(OFFSETS))]
        return torch.cat([*parts, x.new_zeros(len(x) - OFFSETS[-1], weight.shape[1])])

    def grouped(x, weight, bias, operator=grouped_linear):
        return operator(x, weight, int32(OFFSETS, device), bias)

    expected = by_expert(linear, *inputs)
    assert_same_bits(grouped(*inputs), expected)
    assert_same_bits(grouped(*inputs, Kernels({"linear": linear}).grouped_linear), expected)
    checks.assert_layout_ignored(grouped, *inputs)
    checks.assert_matches_float64(grouped, partial(by_expert, functional.linear), *inputs)


def moe(randn, rows=37, width=45, inner=30, count=6, top_k=3):
    probs, ids = randn(rows, count, dtype=torch.float32).softmax(-1).topk(top_k)
    w1, w2 = (
        randn(count, 2 * inner, width, scale=width**-0.5),
        randn(count, width, inner, scale=0.2),
    )
    return (
        randn(rows, width),
        ids.int(),
        probs,
        w1,
        w2,
        randn(count, 2 * inner),
        randn(count, width),
    )


def biased(x, ids, probs, w1, w2, b1, b2, operator=experts, **options):
    return operator(x, ids, probs, w1, w2, "clamped_swiglu", b1=b1, b2=b2, limit=LIMIT, **options)


def in_halves(interleaved):
    return torch.cat([interleaved[:, ::2], interleaved[:, 1::2]], 1)


def slot_by_slot(x, ids, probs, w1, w2, b1, b2, rounded=lambda it: it):
    result = x.new_zeros(*ids.shape, x.shape[1])
    for expert in ids.unique().tolist():
        rows, slots = torch.where(ids == expert)
        hidden, p = linear(rounded(x[rows]), rounded(w1[expert]), b1[expert]), probs[rows, slots]
        hidden = clamped_swiglu(hidden[:, ::2], hidden[:, 1::2], p, LIMIT)
        product = linear(rounded(hidden), rounded(w2[expert]))
        result[rows, slots] = (product.float() + p[:, None] * b2[expert].float()).to(x.dtype)
    return result


def test_each_slot_follows_the_rounding_sequence(randn):
    inputs = moe(randn)
    assert_same_bits(biased(*inputs), slot_by_slot(*inputs))
    checks.assert_rows_independent(lambda *rows: biased(*rows, *inputs[3:]), *inputs[:3])
    checks.assert_layout_ignored(biased, *inputs)
    *routed, w1, w2, b1, b2 = inputs
    halves = biased(*routed, in_halves(w1), w2, in_halves(b1), b2, interleaved=False)
    assert_same_bits(halves, biased(*inputs))


@pytest.mark.parametrize("slices", [1, 2])
def test_autograd_keeps_no_copy_of_transposed_weights(randn, slices):
    *routed, w1, w2, b1, b2 = moe(randn)
    leaves, saved = [it.mT.contiguous().requires_grad_() for it in (w1, w2)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        found = biased(*routed, *(it.mT for it in leaves), b1, b2, slices=slices)
    assert [it.data_ptr() for it in saved if it.dim() == 3] == [it.data_ptr() for it in leaves]
    expected = biased(*routed, w1.requires_grad_(), w2.requires_grad_(), b1, b2, slices=slices)
    assert_same_bits(found, expected)
    gradients = [it.mT for it in torch.autograd.grad(found.sum(), leaves)]
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), (w1, w2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize("quantised", [False, True], ids=["bf16", "mxfp8"])
def test_gpt_oss_width(randn, quantised):
    inputs = moe(randn, rows=5, width=2880, inner=96, count=3, top_k=2)
    expected = slot_by_slot(*inputs, round_to_mxfp8) if quantised else slot_by_slot(*inputs)
    for weight in inputs[3:5] * quantised:
        weight.mxfp8 = Mxfp8Weight(None)
    assert_same_bits(biased(*inputs), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
def test_22_of_512_experts(randn):
    x, _, _, *weights = moe(randn, rows=4, width=32, inner=8, count=512)
    router = randn(512, 32)
    probs, ids = route(x, router, 22)
    assert_same_bits(ids, (x.double() @ router.double().T).topk(22).indices.sort().values.int())
    outputs = biased(x, ids, probs, *weights)
    assert_same_bits(outputs, slot_by_slot(x, ids, probs, *weights))
    checks.assert_close(kernels.combine(outputs), outputs.double().sum(1))


@pytest.mark.parametrize(
    "dtype", [torch.float32], ids=str
)  # Rounding would move the clamps' edges.
def test_matches_the_models_own_formula_in_float64(randn):
    x, ids, *rest = moe(randn)

    def formula(x, probs, w1, w2, b1, b2):
        hidden = torch.einsum("rh,rkih->rki", x, w1[ids]) + b1[ids]
        hidden = clamped(hidden[..., ::2], hidden[..., 1::2], limit=LIMIT)
        return (torch.einsum("rki,rkhi->rkh", hidden, w2[ids]) + b2[ids]) * probs[..., None]

    checks.assert_matches_float64(lambda x, *rest: biased(x, ids, *rest), formula, x, *rest)


@pytest.mark.parametrize("rows", [0, 37])
def test_other_ranks_slots_get_no_bias_and_give_no_gradient(randn, rows):
    x, ids, probs, *weights = moe(randn, rows)
    elsewhere = (ids < 2) | (ids >= 4)
    results = []
    for first, last, shares in (0, 6, probs), (2, 4, probs.masked_fill(elsewhere, torch.nan)):
        leaves = [it[first:last].clone().requires_grad_() for it in weights]
        outputs = biased(x, ids, shares, *leaves, first_expert=first)
        results.append((outputs, *torch.autograd.grad(outputs.sum(), leaves)))
    (whole, *all_gradients), (own, *gradients) = results
    assert_same_bits(own, whole.masked_fill(elsewhere[..., None], 0))
    for found, expected in zip(gradients, all_gradients, strict=True):
        torch.testing.assert_close(found, expected[2:4])


@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
def test_tensor_parallel_ranks_add_the_bias_once_and_share_its_gradient(randn):
    x, ids, probs, w1, w2, b1, b2 = moe(randn)
    leaves = [it.requires_grad_() for it in (x, probs, b2)]
    grad = randn(37, 3, 45)
    whole = biased(x, ids, probs, w1, w2, b1, b2, slices=2)
    shards = list(zip(w1.chunk(2, 1), w2.chunk(2, 2), b1.chunk(2, 1), strict=True))
    partials = []

    def keep(own):
        partials.append(own)
        return own

    def gather(own):
        return torch.cat(partials if own.shape == partials[0].shape else [own, own])

    for shard in shards:
        biased(x, ids, probs, *shard, b2, gather=keep)
    ranks = [biased(x, ids, probs, *shard, b2, gather=gather) for shard in shards]
    first, second, expected = (torch.autograd.grad(it, leaves, grad) for it in (*ranks, whole))
    for result in ranks:
        assert_same_bits(result, whole)
    torch.testing.assert_close([first[0] + second[0], first[1] + second[1]], expected[:2])
    torch.testing.assert_close([first[2], second[2]], [expected[2]] * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
def test_replaced_parts_run_and_get_a_bias_only_if_there_is_one(randn):
    inputs = moe(randn)
    stack = Kernels({"clamped_swiglu": clamped_swiglu})
    assert_same_bits(biased(*inputs, operator=stack.experts), biased(*inputs))
    assert stack.calls == {"experts": 1, "grouped_linear": 2, "clamped_swiglu": 1}
    older = Kernels(
        {"grouped_linear": lambda x, weight, offsets: grouped_linear(x, weight, offsets)}
    )
    assert_same_bits(older.experts(*inputs[:5]), experts(*inputs[:5]))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_replays_with_new_routing_and_biases(randn):
    inputs = moe(randn)
    biased(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = biased(*inputs)
    for changed in inputs[1], *inputs[5:]:
        changed.copy_(changed.flip(0))
    graph.replay()
    assert_same_bits(result, slot_by_slot(*inputs))
