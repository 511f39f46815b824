"""Attention with a sliding window."""

import pytest
import torch

from harnesses.kernels import AttentionBatch, attention
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.checks import int32
from tests.harnesses.kernels.test_attention import LENGTHS, SCALE, STARTS, packed, paginate

each_window = pytest.mark.parametrize("window", [1, 32, 45])


@pytest.fixture
def qkv(randn):
    return tuple(randn(STARTS[-1], count, 24) for count in (4, 2, 2))


def prefill(q, k, v, window):
    return attention(q, k, v, packed(LENGTHS, LENGTHS, STARTS, q.device), SCALE, window)


@pytest.mark.parametrize("window", [2, 45])
def test_values_and_gradients_match_float64(qkv, window):
    def formula(q, k, v):
        k, v = (it.repeat_interleave(2, 1) for it in (k, v))
        sequence = torch.repeat_interleave(torch.tensor(LENGTHS)).to(q.device)
        visible = (sequence[:, None] == sequence).tril().triu(1 - window)
        scores = (torch.einsum("qhd,khd->hqk", q, k) * SCALE).masked_fill(~visible, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    checks.assert_matches_float64(lambda *it: prefill(*it, window), formula, *qkv, roundings=2)


def test_a_window_changes_no_bit_until_it_hides_a_key(qkv):
    whole, windowed = (prefill(*qkv, it)[STARTS[1] : STARTS[2]] for it in (None, 45))
    checks.assert_same_bits(windowed[:45], whole[:45])
    assert (windowed[45:] != whole[45:]).flatten(1).any(1).all()


@each_window
@pytest.mark.parametrize("chunk", [1, 19])
def test_a_chunk_has_the_bits_of_the_prefill_and_reads_no_older_key(qkv, window, chunk):
    q, k, v = qkv
    whole, first = prefill(q, k, v, window), STARTS[1]
    keys, values, table = paginate(k, v, LENGTHS, 16)
    pages, gone = table[1:2].clone(), 0
    for start in range(0, LENGTHS[1] - chunk + 1, chunk):
        while gone <= start - window:  # As an engine frees what has left the window.
            page = pages[0, gone // 16]
            keys[page, gone % 16] = values[page, gone % 16] = torch.nan
            gone += 1
        pages[0, : gone // 16] = -1
        layout = int32([0, chunk], q.device), int32([start + chunk], q.device), chunk
        rows, batch = (
            slice(first + start, first + start + chunk),
            AttentionBatch(*layout, None, pages),
        )
        checks.assert_same_bits(attention(q[rows], keys, values, batch, SCALE, window), whole[rows])


def test_an_empty_window_is_refused(qkv):
    with pytest.raises(ValueError, match="window=0"):
        prefill(*qkv, 0)
