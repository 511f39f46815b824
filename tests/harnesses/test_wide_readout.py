"""A CPU reads a real vocabulary's logits a few rows at a time, which changes no result."""

import pytest
import torch

from certify.protocol import Request, Sampling
from harnesses.common import readout
from harnesses.kernels import Kernels, truncate
from tests.harnesses.kernels.checks import assert_same_bits

ROWS, WIDTH = 7, 50_021


@pytest.fixture
def logits():
    rows = 3 * torch.randn(ROWS, WIDTH + 3, generator=torch.Generator().manual_seed(0))
    assert 1 < readout.CACHED_VALUES / WIDTH < ROWS / 2
    return rows.bfloat16()[:, :WIDTH]


def test_a_digest_is_the_sum_of_its_products_modulo_2_to_the_64(logits):
    multipliers = readout._multipliers(WIDTH, logits.device)
    expected = (logits.float().view(torch.int32).long() * multipliers).sum(-1)
    assert torch.equal(readout.row_digests(logits), expected)
    assert readout.row_digests(logits[:0]).shape == (0,)


@pytest.mark.parametrize("processing", [{}, {"temperature": 1.3, "top_k": 200, "top_p": 0.8}])
def test_a_draw_inverts_the_rows_distribution(logits, processing):
    reader = readout.Readout(Sampling(seed=5, **processing), WIDTH, Kernels())
    tokens = reader.choose(logits, [(Request(id, (0,), 4), 0) for id in range(ROWS)])
    noise = torch.tensor([[readout.uniform(5, id, 1)] for id in range(ROWS)], dtype=torch.float64)
    cumulative = truncate(logits, **processing).double().softmax(-1).cumsum(-1)
    assert torch.equal(tokens, (cumulative <= noise).sum(-1))


def test_stock_logprobs_and_their_gradient_are_those_of_the_whole_batch(logits):
    reader = readout.Readout(Sampling(temperature=0.7), WIDTH, None)
    tokens, leaf = torch.arange(ROWS), logits.requires_grad_()
    found = reader.read_for_loss(leaf, tokens)[1]
    expected = (leaf.float() / 0.7).log_softmax(-1)[tokens, tokens]
    assert_same_bits(found, expected)
    assert_same_bits(*(torch.autograd.grad(it.sum(), leaf)[0] for it in (found, expected)))
