"""The trainers' logprob function has the bits of the kernels that generation runs."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from harnesses import kernels
from harnesses.common import distributed
from harnesses.training import token_logprobs
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.megatron.forked import on_ranks

VOCABULARY = 301
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs(dtype=torch.bfloat16, rows=VOCABULARY, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    x, head = torch.randn(3, 7, 32, generator=generator), torch.randn(rows, 32, generator=generator)
    tokens = torch.randint(VOCABULARY, (3, 7), generator=generator)
    leaves = (it.to(device, dtype).requires_grad_() for it in (x, head / 3))
    return *leaves, tokens.to(device)


def logits_of(x, head):
    return kernels.linear(x.flatten(0, 1), head)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk", [1, 5, None])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "top_k": 200, "top_p": 0.95}], ids=str
)
def test_any_chunk_has_the_bits_of_the_kernels(device, chunk, options):
    x, head, tokens = inputs(device=device)
    logits = logits_of(x, head)
    expected = kernels.logprobs(logits / 6, tokens.flatten(), **options).view(3, 7)
    for operands in (x, tokens, head), (logits.view(3, 7, -1), tokens):
        found, entropy = token_logprobs(*operands, chunk=chunk, divisor=6, **options)
        assert_same_bits(found, expected)
        assert entropy is None


@pytest.mark.parametrize("device", DEVICES)
def test_a_support_or_a_ban_has_the_bits_of_masked_logits(device):
    x, head, _ = inputs(device=device)
    logits = logits_of(x, head)
    tokens, kept = logits[:, :290].argmax(1), kernels.truncate(logits, 0.7, 40, 0.9).isfinite()
    kept[torch.arange(21), tokens] = True
    ids = (
        torch.arange(VOCABULARY, device=device).where(kept, -1).sort(descending=True).values[:, :50]
    )
    options = {"temperature": 0.7, "chunk": 4}
    found = token_logprobs(x.flatten(0, 1), tokens, head, support=ids, **options)[0]
    assert_same_bits(found, kernels.logprobs(logits.masked_fill(~kept, -torch.inf), tokens, 0.7))
    found = token_logprobs(x.flatten(0, 1), tokens, head, banned_from=290, **options)[0]
    logits = logits.detach().clone()
    logits[:, 290:] = -torch.inf
    assert_same_bits(found, kernels.logprobs(logits, tokens, 0.7))


def loss_of(logprobs, entropy):
    weights = torch.linspace(-1, 2, 21).view(3, 7)
    return (logprobs * weights + entropy * weights.flip(0)).sum()


def exact(x, head, tokens):
    """The results and gradients in float64, where negative tokens count for nothing."""
    x, head = (it.detach().double().requires_grad_() for it in (x, head))
    distribution = torch.distributions.Categorical(logits=x @ head[:VOCABULARY].T / 0.8)
    results = distribution.log_prob(tokens.clamp(min=0)), distribution.entropy()
    results = [it * (tokens >= 0) for it in results]
    return *results, *torch.autograd.grad(loss_of(*results), (x, head))


def test_entropy_and_gradients_match_float64_and_skip_negative_tokens():
    x, head, tokens = inputs(torch.float32)
    tokens[1, 2:] = -100
    results = token_logprobs(x, tokens, head, temperature=0.8, entropy=True, chunk=4)
    found = *results, *torch.autograd.grad(loss_of(*results), (x, head))
    for ours, expected in zip(found, exact(x, head, tokens), strict=True):
        torch.testing.assert_close(ours.double(), expected, atol=1e-4, rtol=1e-4)
    nothing = token_logprobs(x, torch.full_like(tokens, -1), head.detach())[0]
    assert not torch.autograd.grad(nothing.sum(), x)[0].any()


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_neither_pass_holds_all_logits():
    x, head = torch.randn(500, 8, requires_grad=True), torch.randn(400, 8, requires_grad=True)
    with Largest() as largest:
        sum(
            token_logprobs(x, torch.arange(500) % 400, head, entropy=True, chunk=50)
        ).sum().backward()
    assert largest.elements == 50 * 400


def split_over(rank):
    distributed.join(rank, torch.device("cpu"))
    options = {"temperature": 0.8, "entropy": True, "chunk": 8, "vocabulary": VOCABULARY}
    for dtype in torch.bfloat16, torch.float32:
        x, head, tokens = inputs(dtype, rows=VOCABULARY + 5)
        own = head.chunk(3)[rank.index]
        results = token_logprobs(x, tokens, own, group=dist.group.WORLD, **options)
        assert_same_bits(results[0], token_logprobs(x, tokens, head[:VOCABULARY], **options)[0])
        logits = logits_of(x, own).view(3, 7, -1)
        assert_same_bits(
            token_logprobs(logits, tokens, group=dist.group.WORLD, **options)[0], results[0]
        )
    *expected, of_head = exact(x, head, tokens)
    found = *results, *torch.autograd.grad(loss_of(*results), (x, own))
    for ours, wanted in zip(found, (*expected, of_head.chunk(3)[rank.index]), strict=True):
        torch.testing.assert_close(ours.double(), wanted, atol=1e-4, rtol=1e-4)


def test_a_padded_vocabulary_over_three_ranks_has_the_bits_of_one(tmp_path):
    on_ranks(tmp_path, 3, split_over)


def test_a_shard_without_its_group_and_a_wrong_shape_are_refused():
    x, head, tokens = inputs()
    with pytest.raises(ValueError, match="If V is split over ranks, pass group"):
        token_logprobs(x, tokens, head[:100])
    with pytest.raises(ValueError, match="one row for each token"):
        token_logprobs(x, tokens[:, 1:], head)
