"""The exchange of a MoE layer with the fixed sizes that a CUDA graph needs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings

from harnesses.kernels import Kernels
from harnesses.megatron.experts import Mixture
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.megatron.forked import on_ranks
from tests.harnesses.megatron.jobs import BF16, gpt, megatron

WIDTH = 2048


def exchange(rank, top_k, most):
    ranks = rank.count
    with megatron(rank, expert_model_parallel_size=ranks), torch.no_grad():
        sizes = {"num_moe_experts": 8 * ranks, "moe_router_topk": top_k, "moe_ffn_hidden_size": 8}
        model = gpt(
            num_layers=1, hidden_size=WIDTH, expert_model_parallel_size=ranks, **sizes, **BF16
        )
        layer, kernels = model.decoder.layers[0].mlp, Kernels()
        torch.manual_seed(rank.index)
        x = torch.randn(5, WIDTH, dtype=torch.bfloat16)
        probs, ids = kernels.route(x, layer.router.weight, top_k)
        ids[0] = torch.arange(top_k) + 8  # One rank has all of this token's experts.
        mixture = Mixture(kernels, model.pg_collection, 1)
        expected = mixture.exchange(layer, x, ids, probs, fixed=False)
        with (
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scatters,
            mock.patch.object(
                mappings, "dist_all_gather_func", wraps=dist.all_gather_into_tensor
            ) as gathers,
        ):
            assert_same_bits(mixture.exchange(layer, x, ids, probs, fixed=True), expected)
    assert expected.float().abs().amax(-1).all() and scatters.called and gathers.called
    to_each_peer = sum(it.args[1].nbytes for it in gathers.call_args_list)
    to_each_peer += sum(it.args[1].nbytes / ranks for it in scatters.call_args_list)
    # An all-gather and a reduce-scatter in BF16 each send every peer as much as `x`.
    assert to_each_peer / (2 * x.nbytes) == pytest.approx(most, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "top_k", "most"), [(8, 8, 4.5), (2, 4, 2.5)])
def test_fixed_sizes_keep_the_bits_and_send_each_token_once(tmp_path, ranks, top_k, most):
    on_ranks(tmp_path, ranks, exchange, top_k, most)
