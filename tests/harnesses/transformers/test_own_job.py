"""What trainers do to a Transformers model: the result is right, or it is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, SequenceParallel, parallelize_module

from harnesses import is_invariant, kernels
from harnesses.common import distributed
from harnesses.transformers import make_invariant
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.megatron.forked import on_ranks
from tests.harnesses.transformers import test_hybrid, test_transformers

KINDS = [*test_transformers.ARCHITECTURES, "hybrid"]
TOKENS = torch.arange(10, 58).view(2, 24)


def build(kind, **changes):
    if kind == "hybrid":
        return test_hybrid.build(**changes)
    return test_transformers.build(kind, **changes)


def invariant(model):
    make_invariant(model)
    return model


def in_bf16(kind):
    """As an engine loads it: the router's bias stays in float32."""
    model = build(kind)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return invariant(model)


def logits(model, tokens=TOKENS, **options):
    return model(tokens, **{"use_cache": False} | options).logits


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return 2 * self.base(x)


@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_alone_makes_padding_harmless(kind):
    model = in_bf16(kind)
    real = torch.ones(2, 31, dtype=torch.bool)
    real[0, :7] = real[1, :2] = real[1, 12:15] = real[1, -2:] = False
    padded = torch.zeros(real.shape, dtype=torch.long).masked_scatter(real, TOKENS)
    expected = logits(model).flatten(0, 1)
    assert_same_bits(logits(model, padded, attention_mask=real.long())[real], expected)


def test_a_mask_alone_counts_the_cached_tokens_and_may_be_positional():
    model = in_bf16("qwen3").model
    padded = nn.functional.pad(TOKENS, (5, 0))
    first = model(padded[:, :20], padded[:, :20] != 0, None, use_cache=True)
    rest = model(padded[:, 20:], padded != 0, None, first[1])
    assert_same_bits(rest.last_hidden_state, model(TOKENS).last_hidden_state[:, 15:])


@pytest.mark.parametrize("kind", KINDS)
def test_float32_weights_under_autocast_give_the_bits_of_bf16(kind):
    master, rounded = invariant(build(kind)), in_bf16(kind)
    master.gradient_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16):
        ours = logits(master.train())
    expected = logits(rounded)
    assert_same_bits(ours, expected)
    for result in ours, expected:
        result.float().square().mean().backward()
    for wide, narrow in zip(master.parameters(), rounded.parameters(), strict=True):
        assert wide.grad.dtype == torch.float32
        assert (wide.grad - narrow.grad).norm() <= 0.02 * narrow.grad.float().norm()


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
@pytest.mark.parametrize("asked_by", ["argument", "config"])
def test_the_auxiliary_loss_and_its_gradient_match_the_stock_model(kind, asked_by):
    options = {"output_router_logits": True}
    changes, options = (options, {}) if asked_by == "config" else ({}, options)
    stock, ours = build(kind, **changes), invariant(build(kind, **changes))
    ours.gradient_checkpointing_enable()
    expected, found = (it.train()(TOKENS, use_cache=False, **options) for it in (stock, ours))
    with torch.no_grad():  # A pass in between must not change what is recomputed.
        assert_same_bits(found.logits, logits(ours, output_router_logits=False))
    torch.testing.assert_close(found.router_logits, expected.router_logits)
    torch.testing.assert_close(found.aux_loss, expected.aux_loss)
    for output in expected, found:
        output.aux_loss.backward()
    for (name, theirs), mine in zip(stock.named_parameters(), ours.parameters(), strict=True):
        if name.endswith(("gate.weight", "router.weight", "embed_tokens.weight")):
            assert theirs.grad.any()
            torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_a_hybrid_returns_its_router_logits():
    models = build("hybrid"), invariant(build("hybrid"))
    expected, found = (it(TOKENS, use_cache=False, output_router_logits=True) for it in models)
    assert found.router_logits
    torch.testing.assert_close(found.router_logits, expected.router_logits, atol=1e-4, rtol=0)


def wrap_a_linear(model):
    mlp = model.model.layers[1].mlp
    mlp.down_proj = Adapter(mlp.down_proj)


def patch_a_linear(model):
    model.lm_head.forward = lambda x: 2 * x @ model.lm_head.weight.T


def use_another_norm(model):
    model.model.norm = nn.LayerNorm(96)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (wrap_a_linear, r"model\.layers\.1\.mlp\.down_proj is a .*Adapter"),
        (patch_a_linear, "lm_head has a patched forward"),
        (use_another_norm, r"model\.norm is a .*LayerNorm"),
    ],
)
def test_an_unknown_module_is_refused_whenever_it_comes(change, message):
    early, late = build("qwen3"), invariant(build("qwen3"))
    for model in early, late:
        change(model)
    stock = logits(early)
    with pytest.raises(ValueError, match=message):
        make_invariant(early)
    assert_same_bits(logits(early), stock)
    assert not is_invariant(late)
    with pytest.raises(ValueError, match=message):
        logits(late)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda model: model.set_attn_implementation("sdpa"), "Attention"),
        (lambda model: setattr(model, "lm_head", nn.Linear(96, 311)), "lm_head"),
        (lambda model: setattr(model.model.norm, "forward", lambda x: x), "model.norm"),
    ],
)
def test_a_model_that_lost_a_kernel_says_so(change, part, caplog):
    model = invariant(build("qwen3"))
    change(model)
    assert is_invariant(model) is False
    assert f"{part} does not run the invariant kernels" in caplog.text
    with pytest.raises(ValueError, match=f"{part} does not run"):
        logits(model)


@pytest.mark.parametrize("kind", KINDS)
def test_is_invariant_tells_models_apart(kind):
    stock, model = build(kind), invariant(build(kind))
    assert is_invariant(model) is True and is_invariant([model, copy.deepcopy(model)])
    assert not any(map(is_invariant, (stock, [model, stock], [], Adapter(model), nn.Linear(1, 1))))
    with pytest.raises(TypeError, match="got a str"):
        is_invariant("a name")


def test_a_deep_copy_keeps_the_kernels_and_has_its_own_weights():
    model = in_bf16("qwen3_moe")
    reference, expected = copy.deepcopy(model), logits(model)
    patch_a_linear(model)
    model.model.norm.weight.data.zero_()
    assert_same_bits(logits(reference), expected)


def test_layers_may_be_wrapped_for_checkpointing_before_or_after():
    expected, early, late = logits(in_bf16("qwen3")), build("qwen3").bfloat16(), in_bf16("qwen3")
    for layers in early.model.layers, late.model.layers:
        layers[0] = checkpoint_wrapper(layers[0])
    for model in invariant(early), late:
        assert is_invariant(model)
        assert_same_bits(logits(model), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"is_causal": False}, "causal"), ({"cu_seq_lens_q": torch.tensor([0, 9, 24])}, "restart")],
)
def test_an_argument_that_attention_would_ignore_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        logits(invariant(build("qwen3")), **options)


def test_logits_are_no_view_so_that_fsdp2_survives_scaling_them_in_place():
    assert logits(invariant(build("qwen3")))._base is None


def test_compiling_is_refused():
    compiled = torch.compile(invariant(build("qwen3")), backend="eager")
    assert not is_invariant(compiled)
    with pytest.raises(ValueError, match=r"torch\.compile"):
        logits(compiled)


def shard(model, parts, **policy):
    mesh = init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32, **policy)
    for part in *parts, model:
        fully_shard(part, mesh=mesh, mp_policy=policy)
    return model


def sharded_job(rank):
    distributed.join(rank, torch.device("cpu"))
    for kind, late, casts in ("qwen3_moe", 0, 1), ("granitemoe", 1, 0), ("hybrid", 0, 0):
        model = build(kind) if late else invariant(build(kind))
        parts = [model.get_input_embeddings(), *model.model.layers]
        parts += [model.lm_head] * (kind != "granitemoe")
        shard(model, parts, cast_forward_inputs=bool(casts))
        if late:
            make_invariant(model)
        assert is_invariant(model)
        outputs = [
            it(TOKENS, use_cache=False, output_router_logits=True) for it in (model, in_bf16(kind))
        ]
        assert_same_bits(outputs[0].logits, outputs[1].logits.float())
        (outputs[0].logits.square().mean() + outputs[0].router_logits[0].mean()).backward()
        assert all(it.grad.full_tensor().any() for it in model.parameters())

    model = invariant(build("qwen3"))
    parts = [it for layer in model.model.layers for it in (layer.self_attn, layer.mlp, layer)]
    with pytest.raises(ValueError, match="only on whole decoder layers"):
        logits(shard(model, parts))
    model = invariant(build("granitemoe"))
    with pytest.raises(ValueError, match="lm_head has an output_dtype"):
        logits(shard(model, [model.lm_head]))
    assert is_invariant(nn.parallel.DistributedDataParallel(invariant(build("qwen3"))))

    mesh, early, late = init_device_mesh("cpu", (2,)), build("qwen3"), invariant(build("qwen3"))
    for model in early, late:
        parallelize_module(model.model.norm, mesh, SequenceParallel())
    with pytest.raises(ValueError, match=r"norm\.weight is a DTensor"):
        make_invariant(early)
    assert not is_invariant(late)
    with pytest.raises(ValueError, match="is a DTensor"):
        logits(late)
    uneven = invariant(build("qwen3"))
    parallelize_module(uneven.lm_head, mesh, ColwiseParallel())
    with pytest.raises(ValueError, match="covers even shards"):
        logits(uneven)
    rows = distribute_tensor(torch.ones(2, 8), mesh, [Replicate()])
    with pytest.raises(ValueError, match="logprobs: logits is a DTensor"):
        kernels.logprobs(rows, torch.tensor([0, 1]))


def test_fsdp2_may_widen_outputs_and_a_dtensor_is_refused(tmp_path):
    on_ranks(tmp_path, 2, sharded_job)
