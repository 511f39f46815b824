from functools import partial

import pytest
import torch

from harnesses.kernels import logprobs, truncate
from tests.harnesses.kernels import checks


@pytest.fixture(
    params=[
        {},
        {"temperature": 0.7},
        {"top_k": 20},
        {"top_p": 0.9},
        {"temperature": 1.3, "top_k": 50, "top_p": 0.8},
    ],
    ids=lambda settings: "+".join(settings) or "raw",
)
def settings(request):
    return request.param


@pytest.fixture
def inputs(randn):
    logits = randn(35, 5003, scale=3)
    return logits, logits.topk(2).indices[:, 1]


def formula(logits, temperature=1.0, top_k=None, top_p=1.0):
    """A token stays if the tokens strictly above it number under k and hold less than p."""
    logits = logits / temperature
    ranked = logits.detach().sort(descending=True).values
    above = torch.searchsorted(-ranked, -logits.detach())
    k = top_k or logits.shape[1]
    probs = ranked.masked_fill(ranked < ranked[:, k - 1 : k], -torch.inf).softmax(-1)
    mass_above = (probs.cumsum(-1) - probs).gather(1, above)
    removed = (above >= k) | ((mass_above >= top_p) & (top_p < 1))
    return logits.masked_fill(removed, -torch.inf).log_softmax(-1)


def test_rows_are_independent(inputs, settings):
    checks.assert_rows_independent(partial(logprobs, **settings), *inputs)


def test_matches_float64(inputs, settings):
    logits, tokens = inputs
    kept = formula(logits.double(), **settings).gather(1, tokens[:, None]).isfinite()[:, 0]
    logits, tokens = logits[kept], tokens[kept]
    checks.assert_matches_float64(
        lambda leaf: logprobs(leaf, tokens, **settings),
        lambda leaf: formula(leaf, **settings).gather(1, tokens[:, None])[:, 0],
        logits,
    )


def test_truncate_removes_the_right_tokens(inputs, settings):
    removed = formula(inputs[0].double(), **settings).isinf()
    assert torch.equal(truncate(inputs[0], **settings).isinf(), removed)


def test_logprobs_are_those_of_the_truncated_logits(inputs, settings):
    logits, tokens = inputs
    expected = logprobs(truncate(logits, **settings), tokens.int())
    checks.assert_same_bits(logprobs(logits, tokens, **settings), expected)


def test_layout_is_ignored(inputs, settings):
    checks.assert_layout_ignored(partial(logprobs, **settings), *inputs)


@pytest.mark.parametrize("poison", [torch.nan, -torch.nan])
def test_one_nan_anywhere_gives_nan(inputs, settings, poison):
    logits, tokens = inputs
    rows = torch.arange(len(logits))
    logits[rows, rows * 147] = poison
    assert logprobs(logits, tokens, **settings).isnan().all()


def test_temperature_is_a_true_division(inputs):
    expected = inputs[0].cpu().float().numpy() / torch.tensor(0.7).numpy()
    checks.assert_same_bits(truncate(inputs[0], 0.7), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("truncation", "kept"),
    [
        ({"top_k": 2}, [0, 1, 1, 1, 0]),
        ({"top_k": 9}, [1, 1, 1, 1, 1]),
        ({"top_p": 0.6}, [0, 1, 1, 1, 0]),
        ({"top_p": 1e-30}, [0, 0, 1, 0, 0]),
    ],
)
def test_ties_and_the_best_token_are_kept(device, truncation, kept):
    logits = torch.tensor([[0.0, 2, 3, 2, 1]], device=device)
    assert truncate(logits, **truncation).isfinite().tolist() == [kept]


def test_greedy_gives_zero_or_minus_infinity_and_no_gradient(device):
    logits = torch.tensor([[0.0, 3, 1]] * 2, device=device, requires_grad=True)
    result = logprobs(logits, torch.tensor([1, 2], device=device), top_k=1)
    result.sum().backward()
    assert result.tolist() == [0, -torch.inf]
    assert not logits.grad.any()


@pytest.mark.parametrize("setting", [{"temperature": 0}, {"top_k": 0}, {"top_p": 0}, {"top_p": 2}])
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        truncate(torch.ones(1, 4), **setting)


@pytest.mark.parametrize("token", [-1, 4])
def test_a_token_outside_the_vocabulary_is_refused(token):
    with pytest.raises(ValueError, match="outside the vocabulary of 4"):
        logprobs(torch.ones(1, 4), torch.tensor([token]))


def test_a_large_call_gives_each_row_its_own_logprob():
    logits = torch.randn(7, 50_021, generator=torch.Generator().manual_seed(0)).bfloat16()
    index = torch.arange(100) % 7  # A CPU takes so many in two parts.
    expected = logprobs(logits, torch.arange(7), 0.7)[index]
    checks.assert_same_bits(logprobs(logits[index], index, 0.7), expected)
