from functools import partial

import pytest
import torch

from harnesses.kernels import route
from tests.harnesses.kernels import checks


@pytest.fixture(params=[torch.float32, torch.float64], ids=["router32", "router64"])
def router(request):
    return partial(route, top_k=3, dtype=request.param)


@pytest.fixture
def inputs(randn):
    return randn(70, 203), randn(13, 203, scale=0.1)


def formula(x, weight, normalize, ids):
    probs = (x @ weight.T).softmax(-1).gather(1, ids.long())
    return probs / probs.sum(-1, keepdim=True) if normalize else probs


def test_rows_are_independent(router, inputs):
    x, weight = inputs
    checks.assert_rows_independent(lambda rows: torch.cat(router(rows, weight), 1), x)


def test_the_best_experts_come_in_ascending_order(router, inputs):
    x, weight = inputs
    best = (x.double() @ weight.double().T).topk(3).indices
    checks.assert_same_bits(router(x, weight)[1], best.sort().values.int())


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("forced", [False, True], ids=["chosen", "forced"])
def test_matches_float64(router, inputs, normalize, forced):
    x, weight = inputs
    ids = router(x.flip(0) if forced else x, weight)[1]
    router = partial(router, normalize=normalize, ids=ids.flip(1).long() if forced else None)
    checks.assert_same_bits(router(x, weight)[1], ids)
    exact = partial(formula, normalize=normalize, ids=ids)
    checks.assert_matches_float64(lambda *leaves: router(*leaves)[0], exact, x, weight)


def test_replaying_its_own_choice_changes_no_bit(router, inputs):
    probs, ids = router(*inputs)
    checks.assert_same_bits(router(*inputs, ids=ids)[0], probs)


def test_a_float32_weight_is_not_rounded(router, inputs, randn):
    x, weight = inputs[0], randn(13, 203, scale=0.1, dtype=torch.float32)
    checks.assert_same_bits(router(x, weight)[0], router(x.float(), weight)[0])


def test_ties_go_to_the_lower_id(router, device):
    scores = torch.tensor([[1.0, 1, 1, 1, 1], [0, 2, 2, 2, 3], [1, 1, 0, 2, 2]], device=device)
    _, ids = router(scores, torch.eye(5, device=device))
    assert ids.tolist() == [[0, 1, 2], [1, 2, 4], [0, 3, 4]]


def test_float64_separates_scores_that_tie_in_float32(device):
    x = torch.tensor([[1.0, 2.0**-30]], device=device)
    weight = torch.tensor([[1.0, 0.0], [1.0, 1.0]], device=device)
    assert route(x, weight, 1)[1].item() == 0
    assert route(x, weight, 1, dtype=torch.float64)[1].item() == 1


def test_nan_reaches_the_probabilities_and_ids_stay_valid(router, inputs):
    x, weight = inputs
    probs, ids = router(torch.full_like(x, torch.nan), weight)
    assert probs.isnan().all()
    assert ((ids >= 0) & (ids < len(weight))).all()


def test_impossible_choices_are_refused():
    x, weight = torch.ones(1, 4), torch.ones(3, 4)
    with pytest.raises(ValueError, match="top_k=4 is out of range"):
        route(x, weight, 4)
    with pytest.raises(ValueError, match="not one of the 3 experts"):
        route(x, weight, 1, ids=torch.tensor([[3]]))


@pytest.mark.parametrize("normalize", [True, False])
def test_a_sigmoid_router_chooses_with_its_bias_and_weighs_without(
    router, inputs, randn, normalize
):
    x, weight = inputs
    bias = randn(13, scale=0.3, dtype=torch.float32)
    plain = router(x, weight)[1]
    router = partial(router, normalize=normalize, sigmoid_bias=bias, scale=2.5)
    probs, ids = router(x, weight)
    best = ((x.double() @ weight.double().T).sigmoid() + bias).topk(3).indices
    checks.assert_same_bits(ids, best.sort().values.int())
    assert not torch.equal(ids, plain)

    def exact(x, weight):
        shares = (x @ weight.T).sigmoid().gather(1, ids.long())
        return 2.5 * (shares / shares.sum(-1, keepdim=True) if normalize else shares)

    checks.assert_matches_float64(lambda *leaves: router(*leaves)[0], exact, x, weight)
    checks.assert_rows_independent(lambda rows: torch.cat(router(rows, weight), 1), x)
    checks.assert_same_bits(router(x, weight, ids=ids.flip(1))[0], probs)
    checks.assert_same_bits(router(x, weight, ids=plain)[1], plain)


def test_experts_come_from_the_groups_with_the_best_pairs(router, device):
    """The best expert's group has the worst pair, and the second and fourth groups tie."""
    bias = torch.tensor([9, 0, 0, 5, 1, 6, 7, 7, 0, 6, 5, 2], device=device) / 8
    x, weight = torch.zeros(1, 4, device=device), torch.zeros(12, 4, device=device)
    grouped = partial(router, x, weight, sigmoid_bias=bias, groups=4)
    assert grouped(top_groups=1)[1].tolist() == [[6, 7, 8]]
    assert grouped(top_groups=2)[1].tolist() == [[5, 6, 7]]
    assert grouped(top_groups=4)[1].tolist() == [[0, 6, 7]]
    with pytest.raises(ValueError, match="from 5 of 4 groups"):
        grouped(top_groups=5)
