import numpy as np
import pytest
import torch

from certify.protocol import Request, Sampling
from harnesses.common.readout import Readout, row_digests
from harnesses.kernels import Kernels, truncate
from harnesses.kernels.logprobs import stock_truncate


def logits(rows, width=50):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


def draw(rows, ids, step=0, **sampling):
    readout = Readout(Sampling(**sampling), rows.shape[1], Kernels())
    return readout.choose(rows, [(Request(id, (0,), 4), step) for id in ids]).tolist()


def test_noise_is_keyed_by_seed_request_and_position_alone():
    rows, ids = logits(12), range(12)
    together = draw(rows, ids)
    assert together == [draw(rows[id : id + 1], [id])[0] for id in ids]
    assert draw(rows, ids, seed=1) != together != draw(rows, ids, step=1)


def test_samples_follow_the_processed_distribution():
    row = torch.tensor([[0.0, 3.0, 1.0, 2.0]])
    counts = np.bincount(draw(row.expand(4000, 4), range(4000), temperature=2.0, top_k=3))
    assert counts[0] == 0
    assert counts[1:] / 4000 == pytest.approx((row[0, 1:] / 2).softmax(0).numpy(), abs=0.03)


def test_vocabulary_padding_is_never_sampled_or_read():
    rows = logits(8)
    padded = torch.cat([rows, torch.full((8, 14), 99.0)], 1)
    readout = Readout(Sampling(), 50, Kernels())
    tokens = readout.choose(padded, [(Request(id, (0,), 4), 0) for id in range(8)])
    assert tokens.max() < 50
    with_padding, without = readout.read(padded, tokens), readout.read(rows, tokens)
    assert with_padding.digests.tobytes() == without.digests.tobytes()
    assert with_padding.logprobs.tobytes() == without.logprobs.tobytes()


def test_any_bit_and_any_swap_changes_a_row_digest():
    rows = logits(1).repeat(34, 1)
    for bit in range(32):
        rows.numpy().view(np.uint32)[bit, bit] ^= 1 << bit
    rows[32, :2] = rows[32, :2].flip(0)
    assert len(row_digests(rows).unique()) == 34


@pytest.mark.parametrize("processing", [(0.7, None, 0.8), (1.0, 5, 1.0), (2.0, 20, 0.3)])
def test_both_stacks_keep_the_same_tokens(processing):
    rows = logits(20)
    kept = stock_truncate(rows, *processing).isfinite()
    assert not kept.all()
    assert kept.tolist() == truncate(rows, *processing).isfinite().tolist()
