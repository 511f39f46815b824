"""Whole runs of SGLang's real scheduler on a CPU."""

import pytest

from tests.harnesses.sglang.environment import BRIEFLY, NEEDS_SGLANG, observed, run_sglang
from tests.harnesses.transformers.test_transformers import build
from tests.inline import on_both_sides

pytestmark = NEEDS_SGLANG
slow = pytest.mark.slow


def test_a_mixture_is_certified_through_a_refit_at_a_temperature(tmp_path):
    settings = "model.layers=2", "steps=1", "sampling.temperature=0.7"
    report = run_sglang(tmp_path, "tiny-moe", *BRIEFLY, *settings)
    side = report["sides"]["generation"]
    assert report["verdict"] == "CERTIFIED" and "sglang" in side["versions"]
    assert not side["settings"]["disable_overlap_schedule"]
    assert report["routing"]["compared"] > 0 and report["refits"][1]["moved"] > 0
    assert all(side["kernel_calls"][it] for it in ("attention", "rope", "experts", "route"))


@slow
@pytest.mark.parametrize("trainer", ["megatron", "fsdp"])
@pytest.mark.parametrize("model", ["tiny-dense", "tiny-moe"])
def test_the_standard_suite_is_certified(tmp_path, model, trainer):
    report = run_sglang(
        tmp_path, model, "device=cpu", "suite=standard", f"training.engine={trainer}"
    )
    assert report["verdict"] == "CERTIFIED"
    assert observed(report, "warm-cache")["cache_hit_tokens"] > 2048
    assert observed(report, "preemption")["preemptions"] > 0
    assert observed(report, "arrivals")["late_arrivals"] > 0
    assert observed(report, "prompt-logprobs")["prefill_chunks"] > 0
    assert observed(report, "same-prompts")["cache_hit_tokens"] == 0  # The refit emptied it.


@slow
@pytest.mark.parametrize("trainer", ["megatron", "fsdp"])
def test_a_real_model_is_certified_through_two_steps(tmp_path, trainer):
    report = run_sglang(tmp_path, "sglang-grpo", *BRIEFLY, f"training.engine={trainer}")
    assert report["verdict"] == "CERTIFIED"
    assert [it["moved"] > 0 for it in report["refits"]] == [False, True, True]


@slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [("tiny-dense", "{tp: 2}"), ("tiny-moe", "{tp: 2, ep: 2}"), ("tiny-moe", "{tp: 2, etp: 2}")],
)
def test_several_ranks_are_certified_through_a_refit_on_loopback(tmp_path, model, layout):
    settings = "steps=1", "training.engine=megatron", f"generation.layout={layout}"
    engine = "generation.engine=tests.harnesses.sglang.loopback:OnLoopback"
    report = run_sglang(tmp_path, model, *BRIEFLY, *settings, engine)
    assert report["verdict"] == "CERTIFIED" and len(report["sides"]["generation"]["ranks"]) == 2


@slow
@pytest.mark.parametrize("family", ["qwen2", "mistral", "granitemoe"])
def test_each_other_family_is_certified(tmp_path, family):
    build(family, sliding_window=None).bfloat16().save_pretrained(tmp_path / "model")
    report = run_sglang(tmp_path, "default", f"model.name={tmp_path / 'model'}", *BRIEFLY)
    assert report["verdict"] == "CERTIFIED"


@slow
@pytest.mark.parametrize("model", ["tiny-dense", "tiny-moe"])
def test_its_own_kernels_fail(tmp_path, model):
    stock = *on_both_sides("stack=stock"), "explain=true"
    report = run_sglang(tmp_path, model, *BRIEFLY, *stock, exits=1)
    assert report["tokens"]["mismatched"] > 0 and report["metrics"]["mean_abs_diff"] < 0.1
    assert report["divergence"]["layer"] == 0


@slow
def test_a_fault_is_localised_under_tensor_parallelism(tmp_path):
    fault = "generation.kernels.swiglu=tests.faults.arithmetic:swiglu_rounded_twice"
    settings = fault, "explain=true", "generation.layout.tp=2", "model.layers=2"
    found = run_sglang(tmp_path, "tiny-dense", *BRIEFLY, *settings, exits=1)["divergence"]
    assert (found["layer"], found["operator"]) == (0, "swiglu")
