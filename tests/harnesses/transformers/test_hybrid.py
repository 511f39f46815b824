"""Nemotron-H hybrids in Transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from certify.core.errors import UsageError
from certify.families import presets
from harnesses.transformers import make_invariant
from tests.faults.running import only
from tests.harnesses.kernels.checks import assert_same_bits
from tests.inline import on_both_sides, run_inline

SMALL = {"hidden_size": 72, "vocab_size": 311, "n_routed_experts": 6, "initializer_range": 0.1}
# Those in which a Mamba state is cut, moved, dropped or skipped.
STATEFUL = "arrivals", "off-grid-chunks", "preemption", "packing", "left-padding", "tied-routers"


def build(**changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**presets()["tiny-hybrid"] | SMALL | changes)
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            # Older Transformers clamps the least steps, which this keeps clear of.
            tensor += 0.1 * torch.randn_like(tensor) + 3 * name.endswith("dt_bias")
    return model


@pytest.mark.parametrize("pattern", ["ME*M-E", "M*-"])
def test_a_checkpoint_certifies_and_is_right(tmp_path, pattern):
    build(hybrid_override_pattern=pattern).save_pretrained(tmp_path / "model")
    with only("generation-vs-scoring"):
        report = run_inline(tmp_path / "run", "precision.dtype=fp32", model=tmp_path / "model")
    assert report.verdict == "CERTIFIED", report.reasons
    assert 0 < report.accuracy[0].error < 1e-5


def test_states_survive_every_schedule(tmp_path):
    with only(*STATEFUL):
        report = run_inline(
            tmp_path / "run", "suite=standard", "accuracy=false", model="tiny-hybrid"
        )
    assert report.verdict == "CERTIFIED", report.reasons
    assert {scenario.name for scenario in report.scenarios} == set(STATEFUL)


@pytest.mark.slow
def test_the_preset_certifies_under_standard(tmp_path):
    report = run_inline(tmp_path / "run", "suite=standard", model="tiny-hybrid")
    assert report.verdict == "CERTIFIED", report.reasons
    assert report.accuracy


@pytest.mark.parametrize(
    ("operator", "fault", "layer"),
    [("mamba_scan", "scan_with_a_bf16_state", 0), ("experts", "experts_weighted_after_fc2", 2)],
)
def test_a_planted_fault_is_traced(tmp_path, operator, fault, layer):
    settings = f"generation.kernels.{operator}=tests.faults.hybrid:{fault}", "accuracy=false"
    with only("generation-vs-scoring"):
        report = run_inline(tmp_path / "run", *settings, "explain=true", model="tiny-hybrid")
    assert report.verdict == "FAILED", report.reasons
    assert (report.divergence.layer, report.divergence.operator) == (layer, operator)


def test_stock_keeps_its_own_kernels_and_fails(tmp_path):
    settings = *on_both_sides("stack=stock"), "router_replay=true", "accuracy=false"
    with only("generation-vs-scoring"):
        report = run_inline(tmp_path / "run", *settings, model="tiny-hybrid")
    assert report.verdict == "FAILED" and report.tokens.mismatched > 0, report.reasons
    assert report.metrics.gen_kl_error < 0.01


def test_gradients_match_the_stock_model():
    stock, invariant = build(), build()
    make_invariant(invariant)
    ids = torch.arange(1, 161).view(2, 80)
    for model in stock, invariant:
        model(ids, labels=ids, use_cache=False).loss.backward()
    for ours, theirs in zip(invariant.parameters(), stock.parameters(), strict=True):
        assert theirs.grad.any()
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_transformers_own_generate_gives_the_bits_of_scoring():
    model = build().bfloat16().eval()
    make_invariant(model)
    prompts = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]])
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(prompts, attention_mask=prompts > 0, max_new_tokens=6, **options)
    scored = model(output.sequences[:1, 3:-1], use_cache=False).logits[0, 1:]
    assert_same_bits(torch.stack(output.logits)[:, 0], scored)


def test_what_the_kernels_lack_is_refused(tmp_path):
    with pytest.raises(UsageError, match="routing by groups of experts"):
        make_invariant(build(n_group=2))
    with pytest.raises(UsageError, match=r"has the layers Mamba2, but a hybrid needs both"):
        run_inline(tmp_path / "run", "model.layers=1", model="tiny-hybrid")
