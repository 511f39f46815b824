"""`Exchange` over real gloo groups, whose ranks are threads."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harnesses.kernels import experts, row_parallel_linear
from harnesses.kernels.partials import Exchange
from tests.harnesses.kernels.checks import assert_same_bits


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def on_ranks(monkeypatch):
    """Each rank's result of `work(rank, exchange)`."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(count, work):
        store = dist.HashStore()

        def one(rank):
            group = dist.ProcessGroupGloo(store, rank, count, timedelta(seconds=60))
            return work(rank, Exchange(group))

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(one, range(count)))

    return run


@pytest.mark.parametrize(("ranks", "rows"), [(2, 21), (3, 1), (6, 4), (2, 0)])
def test_an_exchange_has_the_bits_of_one_wide_matrix(randn, on_ranks, ranks, rows):
    x, weight, bias = randn(rows, 300), randn(37, 300), randn(37)

    def work(rank, exchange):
        shard = x.chunk(ranks, 1)[rank], weight.chunk(ranks, 1)[rank], bias, 6 // ranks
        return [row_parallel_linear(*shard, it) for it in (exchange, exchange.__call__)]

    for results in on_ranks(ranks, work):
        for result in results:
            assert_same_bits(result, row_parallel_linear(x, weight, bias, slices=6))


def test_experts_exchange_their_second_matmul(randn, on_ranks):
    w1, w2 = randn(3, 16, 9), randn(3, 9, 16)
    routed = randn(5, 9), torch.arange(10).view(5, 2) % 3, randn(5, 2, dtype=torch.float32)

    def work(rank, exchange):
        weights = w1.chunk(2, 1)[rank], w2.chunk(2, 2)[rank]
        return experts(*routed, *weights, "squared_relu", gather=exchange)

    for result in on_ranks(2, work):
        assert_same_bits(result, experts(*routed, w1, w2, "squared_relu", slices=2))


def test_a_rank_of_eight_sends_one_and_a_half_all_reduces(on_ranks, monkeypatch):
    x, sent = torch.ones(16, 16, dtype=torch.bfloat16), []
    all_to_all, all_gather = dist.all_to_all_single, dist.all_gather

    def scatter(out, tensor, group):
        sent.append(tensor.nbytes * 7 / 8)
        all_to_all(out, tensor, group=group)

    def gather(out, tensor, group):
        sent.append(tensor.nbytes * 7)
        all_gather(out, tensor, group)

    monkeypatch.setattr(dist, "all_to_all_single", scatter)
    monkeypatch.setattr(dist, "all_gather", gather)
    (result, *_) = on_ranks(8, lambda _, exchange: row_parallel_linear(x, x, gather=exchange))
    ring_all_reduce = 2 * result.nbytes * 7 / 8
    assert sum(sent) / 8 == 1.5 * ring_all_reduce
