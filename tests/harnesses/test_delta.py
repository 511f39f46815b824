"""The delta rule's mixer, against Transformers' own layer and across ranks."""

import pytest
import torch

from certify.core.spec import DeltaRule, ModelSpec
from harnesses.common import distributed
from harnesses.common.context import zigzag
from harnesses.common.delta import OPERATORS, Delta
from harnesses.common.mixer import state_bytes
from harnesses.kernels import Kernels
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.recurrent import packed
from tests.harnesses.megatron.forked import on_ranks

BLOCK = DeltaRule(key_heads=2, value_heads=6, key_size=12, value_size=10, taps=4)
SPEC = ModelSpec(((BLOCK,),), 32, 8, 128, 1e-6, False)
TOKENS = 72


def parameters_and_rows():
    random = torch.Generator().manual_seed(0)
    shapes = (108, 1, 4), (6,), (6,), (10,), (TOKENS, sum(BLOCK.projected.values()))
    return [torch.randn(it, generator=random, requires_grad=True) for it in shapes]


def test_it_computes_the_values_and_gradients_of_transformers_layer():
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    torch.manual_seed(0)
    config = qwen.Qwen3_5TextConfig(
        hidden_size=32,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=12,
        linear_value_head_dim=10,
    )
    layer, x, kernels = qwen.Qwen3_5GatedDeltaNet(config, 0), torch.randn(TOKENS, 32), Kernels()
    layer.norm.weight.data.normal_()
    layer.dt_bias.data.normal_(-4)
    rows = torch.cat([getattr(layer, f"in_proj_{it}")(x) for it in ("qkv", "z", "b", "a")], 1)
    delta = Delta(layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.norm.weight)
    ours = layer.out_proj(delta.mix(kernels, SPEC, rows, packed([TOKENS]), None))
    assert kernels.calls == dict.fromkeys(OPERATORS, 1)
    found, expected = (
        [it, *torch.autograd.grad(it.square().sum(), [*layer.parameters()])]
        for it in (ours, layer(x[None])[0])
    )
    for own, stock in zip(found, expected, strict=True):
        assert (own - stock).norm() < 1e-4 * stock.norm()


@torch.no_grad()
def test_decode_from_its_own_states_has_the_bits_of_training():
    *parameters, rows = parameters_and_rows()
    delta = Delta(*parameters)
    states = delta.zeros(SPEC, 1, rows)
    assert sum(it.nbytes for it in states) == state_bytes(BLOCK, 1)
    parts = rows.split([TOKENS - 3, 1, 1, 1])
    steps = [delta.mix(Kernels(), SPEC, it, packed([len(it)]), states) for it in parts]
    checks.assert_same_bits(torch.cat(steps), delta.mix(Kernels(), SPEC, rows, packed([72]), None))


def mix_across(rank):
    distributed.join(rank, torch.device("cpu"))
    context = zigzag(torch.distributed.group.WORLD, (0, 16, TOKENS), torch.device("cpu"))
    leaves = *parameters, rows = parameters_and_rows()
    delta, widths = Delta(*parameters), []

    def mix(layer, whole):
        widths.append(layer.width)
        return layer.mix(Kernels(), SPEC, whole[:, 0], packed([16, TOKENS - 16]), None)[:, None]

    whole = delta.across(None, SPEC, rows[:, None], mix)
    own = delta.across(context, SPEC, context.own(rows)[:, None], mix)
    assert widths == [60, 30]
    checks.assert_same_bits(own, context.own(whole))
    found, expected = (torch.autograd.grad(it.square().sum(), leaves) for it in (own, whole))
    for part, total in zip(found, expected, strict=True):
        torch.distributed.all_reduce(part := part.contiguous())
        assert (part - total).norm() < 1e-4 * total.norm()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_context_parallelism_keeps_the_bits_and_the_gradients(tmp_path, ranks):
    """Four ranks are more than the key heads, so pairs of them repeat each other's work."""
    on_ranks(tmp_path, ranks, mix_across)
