"""What trainers do to a Megatron model: the result is right, or it is refused."""

from functools import partial

import pytest
import torch
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

from harnesses import is_invariant
from harnesses.megatron import make_invariant
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.megatron.forked import on_ranks
from tests.harnesses.megatron.jobs import (
    BF16,
    HYBRID,
    MOE,
    TOKENS,
    distribute,
    gpt,
    logits,
    mamba,
    megatron,
    train,
)


def invariant(model, architecture=MOE):
    make_invariant(model, architecture)
    return model


def alone(rank, check):
    with megatron(rank):
        check()


def on_one_rank(check):
    """Make a test of a function that needs Megatron's process groups."""
    return lambda tmp_path: on_ranks(tmp_path, 1, alone, check)


def three_steps(rank, ep):
    with megatron(rank, expert_model_parallel_size=ep):
        for build, architecture in (gpt, MOE), (mamba, HYBRID):
            results = []
            for overlap, late in (False, False), (True, False), (True, True):
                model = build(expert_model_parallel_size=ep, **BF16)
                start = {name: it.detach().clone() for name, it in model.named_parameters()}
                wrapped, optimizer = distribute(
                    model if late else invariant(model, architecture), overlap
                )
                if late:
                    places = [it.data_ptr() for it in model.parameters()]
                    make_invariant([wrapped], architecture)
                    assert [it.data_ptr() for it in model.parameters()] == places
                assert is_invariant([wrapped])
                results.append(train(wrapped, optimizer, (TOKENS + rank.index) % 128))
            for name, expected in results[0].items():
                assert not torch.equal(expected, start[name]), name
                assert all(torch.equal(bits(it[name]), bits(expected)) for it in results), name


def tensor_parallel_loss(rank):
    with megatron(rank, tensor_model_parallel_size=2):
        model = invariant(gpt(tensor_model_parallel_size=2, moe_aux_loss_coeff=0.5))
        with pytest.raises(ValueError, match="sequence_parallel=True"):
            logits(model)
        assert logits(model.eval()).isfinite().all()


def test_an_auxiliary_loss_under_tp_needs_sequence_parallelism(tmp_path):
    on_ranks(tmp_path, 2, tensor_parallel_loss)


def bits(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("ep", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_overlap_param_gather_changes_no_weight(tmp_path, ep):
    """Every expert has two copies, and the kernels come before the optimizer or after it."""
    on_ranks(tmp_path, 2 * ep, three_steps, ep)


def chunks():
    models = [gpt(mtp_num_layers=0, **BF16), gpt(**BF16)]
    wrapped = [Float16Module(it.config, it) for it in models]
    assert not is_invariant(wrapped)
    with pytest.raises(ValueError, match="hidden_dropout"):
        make_invariant([*wrapped, gpt(hidden_dropout=0.1)], MOE)
    assert not any(map(is_invariant, wrapped))
    make_invariant(wrapped[:1], MOE)
    assert is_invariant(wrapped[0]) and not is_invariant(wrapped)
    make_invariant(wrapped, MOE)
    assert is_invariant(wrapped) is True
    assert_same_bits(logits(models[0], TOKENS[1:, :5]), logits(models[1])[1:, :5])


def auxiliary_losses():
    padding = torch.arange(16) >= torch.tensor([[16], [9]])
    kinds = "aux_loss", "seq_aux_loss", "global_aux_loss"
    cases = [{"moe_router_load_balancing_type": it, "moe_aux_loss_coeff": 0.5} for it in kinds]
    plain = logits(invariant(gpt()))
    for settings in *cases, {"moe_z_loss_coeff": 0.5}:
        for mask in None, padding:
            stock, ours, logged = gpt(**settings), invariant(gpt(**settings)), []
            for model in stock, ours:
                get_moe_metrics_tracker().clear()
                output = logits(model, padding_mask=mask)
                (0 * output.sum()).backward()  # Whatever is left comes from the router's loss.
                logged.append(sum(it.values for it in get_moe_metrics_tracker().metrics.values()))
            assert_same_bits(output, plain)
            assert logged[0].all()
            torch.testing.assert_close(*logged)
            assert all(layer.mlp.router.weight.grad.any() for layer in ours.decoder.layers)
            for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
                torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-5, rtol=1e-3)

    unused = invariant(gpt(moe_router_load_balancing_type="none", moe_aux_loss_coeff=0.5))
    (0 * logits(unused).sum()).backward()
    assert not any(it.grad.any() for it in unused.parameters())


def replay(**settings):
    RouterReplay.clear_global_router_replay_instances()
    stock = gpt(moe_enable_routing_replay=True, **settings)
    ours = invariant(gpt(moe_enable_routing_replay=True, **settings))
    RouterReplay.set_global_router_replay_action(RouterReplayAction.RECORD)
    logits(stock)
    free = logits(ours)
    recorded = RouterReplay.get_recorded_data()
    for theirs, mine in zip(recorded[:2], recorded[2:], strict=True):
        assert torch.equal(mine, theirs.sort().values)

    RouterReplay.set_replay_data([(it + 1) % 4 for it in recorded])
    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    forced = logits(ours)
    torch.testing.assert_close(forced, logits(stock), atol=1e-4, rtol=0)
    assert (forced - free).abs().max() > 0.01

    RouterReplay.set_replay_data(recorded)
    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)
    assert_same_bits(logits(ours), forced)  # Recomputation takes microbatches in order.
    assert_same_bits(logits(ours), free)


class Adapter(torch.nn.Module):
    """Like a LoRA wrapper, it shows its linear's weight, but not a norm fused into that."""

    def __init__(self, base):
        super().__init__()
        self.to_wrap, self.bias = base, None

    weight = property(lambda self: self.to_wrap.weight)

    def forward(self, x):
        return self.to_wrap(x)


def wrappers():
    for path in (
        "decoder.layers.1.self_attention.linear_qkv",
        "decoder.layers.0.mlp.experts.local_experts.2.linear_fc1",
        "decoder.layers.0.mlp.router",
        "decoder.final_layernorm",
        "output_layer",
    ):
        early, late = gpt(), invariant(gpt())
        for model in early, late:
            model.set_submodule(path, Adapter(model.get_submodule(path)))
        with pytest.raises(ValueError, match=f"{path} is a .*Adapter"):
            make_invariant(early, MOE)
        assert not is_invariant(late)
        with pytest.raises(ValueError, match=f"{path} is a .*Adapter"):
            logits(late)
    with pytest.raises(ValueError, match=r"The model is a .*Adapter"):
        make_invariant(Adapter(gpt()), MOE)
    model = invariant(gpt())
    del model.output_layer.forward
    assert not is_invariant(model)
    with pytest.raises(ValueError, match="output_layer does not run"):
        logits(model)


def other_models():
    for model, message in [
        (gpt(moe_router_load_balancing_type="sinkhorn"), "type=sinkhorn"),
        (gpt(moe_router_force_biased=1.0), "moe_router_force_biased=1.0"),
        (gpt({"rotary_base": 500}), "rotary_base=500, but its architecture has 10000"),
        (gpt({"rotary_percent": 0.5}), "rotary_percent=0.5"),
        (gpt({"position_embedding_type": "learned_absolute"}), "position_embeddings is a"),
        (gpt({"position_embedding_type": "none"}), "RoPE=False"),
        (mamba(), "is a HybridModel"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_invariant(model, MOE)


def masks_and_autocast():
    model, future = invariant(gpt(**BF16)), torch.ones(16, 16, dtype=torch.bool).triu(1)
    expected, right = logits(model), torch.arange(16) >= torch.tensor([[16], [9]])
    for form in (
        lambda it: future | it[:, None, None],
        lambda it: it[:, None, None],
        lambda it: ~it,
    ):
        assert_same_bits(logits(model, mask=form(right)), expected)
        with pytest.raises(ValueError, match="as left padding does"):
            logits(model, mask=form(right.flip(1)))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(logits(model), expected)
        with pytest.raises(ValueError, match=r"Autocast asks for torch\.bfloat16"):
            logits(invariant(gpt()))


def recomputation():
    whole = {"recompute_granularity": "full", "recompute_method": "uniform"}
    parts = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    gradients = []
    for settings in {}, whole | {"recompute_num_layers": 1}, parts:
        model = invariant(gpt(moe_aux_loss_coeff=0.5, **settings))
        logits(model).square().mean().backward()
        gradients.append([it.grad for it in model.parameters()])
    for found in gradients[1:]:
        torch.testing.assert_close(found, gradients[0])


test_a_list_of_wrapped_chunks_without_mtp_layers_is_accepted = on_one_rank(chunks)
test_auxiliary_losses_and_their_gradients_match_megatrons = on_one_rank(auxiliary_losses)
test_routes_are_recorded_and_replayed_as_megatron_does = on_one_rank(replay)
test_replay_holds_with_mlp_chunks = on_one_rank(partial(replay, mlp_chunks_for_training=2))
test_a_wrapper_is_refused_whenever_it_comes = on_one_rank(wrappers)
test_what_the_kernels_would_ignore_is_refused = on_one_rank(other_models)
test_a_mask_or_autocast_that_would_matter_is_refused = on_one_rank(masks_and_autocast)
test_recomputation_changes_no_gradient = on_one_rank(recomputation)
