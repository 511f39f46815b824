"""The absorbed form of latent attention, against the expanded one that defines it."""

from dataclasses import replace

import pytest
import torch

from certify.core.spec import LatentAttention, Rope
from certify.protocol import UsageError
from harnesses.common import distributed, latent
from harnesses.common.context import Context
from harnesses.kernels import AttentionBatch, Kernels, rope_table
from harnesses.kernels.mxfp8_linear import Mxfp8Weight
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.checks import int32
from tests.harnesses.kernels.conftest import device, dtype, randn  # noqa: F401
from tests.harnesses.megatron.forked import on_ranks

HEADS, NOPE, ROPE, VALUE, RANK, TOKENS = 4, 24, 16, 40, 32, 48
ROTARY = Rope("default", 100.0, {}, interleaved=True)
BLOCK = LatentAttention(
    *(HEADS, HEADS, NOPE + ROPE, ROTARY),
    scale=0.2,
    latent=RANK,
    query_rank=None,
    norm_epsilon=1e-6,
    rope_size=ROPE,
    value_size=VALUE,
)
TABLE = rope_table(100.0 ** -torch.linspace(0, 1, ROPE // 2), TOKENS)


@pytest.fixture
def inputs(randn):  # noqa: F811
    weight = randn(HEADS * (NOPE + VALUE), RANK, scale=RANK**-0.5)
    return weight, randn(TOKENS, HEADS, NOPE + ROPE), randn(TOKENS, RANK), randn(TOKENS, ROPE)


def one_sequence(where):
    offsets = int32([0, TOKENS], where)
    return AttentionBatch(offsets, offsets.diff(), TOKENS, offsets)


def absorbed(weight, *rows, block=BLOCK):
    kernels, where = Kernels(), weight.device
    positions = torch.arange(TOKENS, device=where)
    q, k = latent.absorb(kernels, block, weight, *rows, positions, TABLE.to(where))
    attended = kernels.attention(q, k, latent.values(block, k), one_sequence(where), block.scale)
    return latent.expand(kernels, block, weight, attended)


def expanded(weight, q, normed, k_pe, block=BLOCK):
    turns = torch.complex(*TABLE.to(q).chunk(2, -1))[:, None]

    def rotated(x):
        pairs = (x[..., ::2], x[..., 1::2]) if block.rope.interleaved else x.chunk(2, -1)
        return torch.view_as_real(torch.complex(*pairs) * turns).flatten(2)

    k, v = (normed @ weight.T).view(TOKENS, HEADS, -1).split([NOPE, VALUE], -1)
    q = torch.cat([q[..., :NOPE], rotated(q[..., NOPE:])], -1)
    k = torch.cat([k, rotated(k_pe[:, None]).expand(-1, HEADS, -1)], -1)
    heads = (it.transpose(0, 1) for it in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads, is_causal=True, scale=block.scale).transpose(0, 1)


@pytest.mark.parametrize("interleaved", [True, False])
def test_values_and_gradients_match_the_expanded_form_in_float64(inputs, interleaved):
    block = replace(BLOCK, rope=replace(ROTARY, interleaved=interleaved))
    forms = (lambda *it, form=form: form(*it, block=block) for form in (absorbed, expanded))
    checks.assert_matches_float64(*forms, *inputs, roundings=4)


def test_a_shard_of_heads_keeps_its_bits(inputs):
    weight, q, *keys = inputs
    shard = absorbed(weight.chunk(2)[1], q[:, 2:], *keys)
    checks.assert_same_bits(shard, absorbed(*inputs)[:, 2:])


def decoder(weight):
    """A step of one sequence on a cache of pages of 16, which reads nothing back to the host."""
    kernels, table, where = Kernels(), TABLE.to(weight.device), weight.device
    cache = weight.new_full((TOKENS, 1, RANK + ROPE), torch.nan)
    offsets, pages = int32([0, 1], where), int32([[0, 1, 2]], where)

    @torch.no_grad()
    def step(position, *rows):
        q, k = latent.absorb(kernels, BLOCK, weight, *rows, position, table)
        paged = cache.index_copy_(0, position, k).unflatten(0, (-1, 16))
        batch = AttentionBatch(offsets, position.int() + 1, 1, block_table=pages)
        attended = kernels.attention(q, paged, latent.values(BLOCK, paged), batch, BLOCK.scale)
        return latent.expand(kernels, BLOCK, weight, attended)

    return step


def test_decode_on_the_small_cache_has_the_bits_of_training(inputs):
    weight, *rows = inputs
    step, positions = decoder(weight), torch.arange(TOKENS, device=weight.device)
    steps = [step(*each) for each in zip(*(it.split(1) for it in (positions, *rows)), strict=True)]
    checks.assert_same_bits(torch.cat(steps), absorbed(weight.requires_grad_(), *rows))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_decodes_with_the_weight_of_the_latest_refit(inputs):
    weight, *rows = inputs
    step, graph = decoder(weight), torch.cuda.CUDAGraph()
    rows = torch.arange(TOKENS, device="cuda"), *rows
    held = [it[:1].clone() for it in rows]
    step(*held)
    with torch.cuda.graph(graph):
        out = step(*held)
    expected = absorbed(weight.mul_(1.5), *rows[1:])
    for token in range(TOKENS):
        for buffer, source in zip(held, rows, strict=True):
            buffer.copy_(source[token : token + 1])
        graph.replay()
        checks.assert_same_bits(out[0], expected[token])


def test_a_weight_of_other_heads_or_in_mxfp8_is_refused():
    weight, attended = torch.ones(2 * (NOPE + VALUE), RANK), torch.ones(1, HEADS, RANK)
    with pytest.raises(ValueError, match=r"kv_b_proj\.weight has shape \[128, 32\]"):
        latent.expand(Kernels(), BLOCK, weight, attended)
    weight.mxfp8 = Mxfp8Weight(None)
    with pytest.raises(UsageError, match="MXFP8"):
        latent.expand(Kernels(), BLOCK, weight, attended[:, :2])


def attend_across(rank, heads):
    """One key head, whose values are a part of it, and sinks."""
    distributed.join(rank, torch.device("cpu"))
    context, random = Context(torch.distributed.group.WORLD), torch.Generator().manual_seed(0)
    shapes = (TOKENS, heads, RANK + ROPE), (TOKENS, 1, RANK + ROPE), (heads,)
    leaves = q, k, sinks = [torch.randn(it, generator=random, requires_grad=True) for it in shapes]

    def attend(q, k, sinks):
        values = latent.values(BLOCK, k)
        return Kernels().attention(q, k, values, one_sequence("cpu"), 0.2, sinks=sinks)

    whole = attend(*leaves)
    shares = context.attention_inputs(context.own(q), context.own(k))
    own = context.to_rows(attend(*shares, context.own_heads(sinks)), context.parts(heads))
    checks.assert_same_bits(own, context.own(whole))
    found, expected = (torch.autograd.grad(it.square().sum(), leaves) for it in (own, whole))
    for part, total in zip(found, expected, strict=True):
        torch.distributed.all_reduce(part)
        torch.testing.assert_close(part, total, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("ranks", "heads"), [(2, 4), pytest.param(4, 6, marks=pytest.mark.slow)])
def test_context_parallelism_keeps_the_bits_and_the_gradients(tmp_path, ranks, heads):
    on_ranks(tmp_path, ranks, attend_across, heads)
