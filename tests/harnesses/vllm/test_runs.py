"""Whole runs on the CPU: vLLM's real engine generates, and another engine trains."""

import pytest

from harnesses.vllm import VllmHarness
from tests.faults.running import only
from tests.harnesses.vllm import inside
from tests.harnesses.vllm.forked import run_forked

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRUNCATED = "sampling.temperature=0.7", "sampling.top_k=40", "sampling.top_p=0.9"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_certified(report):
    assert report.verdict == "CERTIFIED", report.reasons
    assert report.tokens.compared > 0 == report.tokens.mismatched
    assert any("certifies no GPU numerics" in line for line in report.scope.substitutions)


@pytest.mark.parametrize(
    ("trainer", "model"),
    [
        ("megatron", "tiny-moe"),
        ("transformers", "tiny-dense"),
        slow("megatron", "tiny-dense"),
        slow("transformers", "tiny-moe"),
        slow("megatron", SMOL),
        slow("transformers", SMOL),
    ],
)
def test_two_steps_with_refits_certify(tmp_path, trainer, model):
    report = run_forked(tmp_path / "run", "steps=2", "accuracy=true", model=model, trainer=trainer)
    assert_certified(report)
    assert [refit.moved > 0 for refit in report.refits] == [False, True, True]
    assert {scenario.step for scenario in report.scenarios} == {0, 1, 2}
    assert report.sides["generation"].settings["logprobs_mode"] == "raw_logprobs"
    if model == "tiny-moe":
        assert report.routing.compared > 0 == report.routing.flipped


@pytest.mark.parametrize(
    ("trainer", "model"),
    [("megatron", "tiny-moe"), slow("transformers", "tiny-dense"), slow("megatron", SMOL)],
)
def test_stock_fails(tmp_path, trainer, model):
    stock = "generation.stack=stock", "training.stack=stock"
    report = run_forked(tmp_path / "run", *stock, model=model, trainer=trainer)
    assert (report.verdict, report.error) == ("FAILED", None)
    assert report.tokens.mismatched > 0


@pytest.mark.parametrize("mode", ["processed_logprobs", slow("raw_logprobs")])
def test_either_kind_of_returned_logprob_certifies_under_truncation(tmp_path, mode):
    report = run_forked(tmp_path / "run", *TRUNCATED, f"generation.options.logprobs_mode={mode}")
    assert_certified(report)
    assert report.sides["generation"].settings["logprobs_mode"] == mode


class KeepsItsFinalNorm(VllmHarness):
    def write_weight(self, name, tensor):
        if name != "model.norm.weight":
            super().write_weight(name, tensor)


@pytest.mark.slow
def test_a_refit_goes_through_a_subclass_that_writes_weights_its_own_way(tmp_path):
    engine = "generation.engine=tests.harnesses.vllm.test_runs:KeepsItsFinalNorm"
    report = run_forked(tmp_path / "run", engine, "steps=1", "grpo.learning_rate=1e-2")
    assert report.verdict == "FAILED" and report.refits[1].differing == ["model.norm.weight"]


def test_a_replaced_kernel_runs_inside_vllm_and_is_found(tmp_path):
    kernel = f"generation.kernels.rms_norm={inside.__name__}:norm_that_changes_at_eight_rows"
    report = run_forked(tmp_path / "run", kernel, "explain=true")
    assert report.verdict == "FAILED" and report.tokens.mismatched > 0
    found = report.divergence
    assert (found.layer, found.operator, found.inconsistent) == (0, "rms_norm", ["generation"])
    assert found.trigger == "at 8 rows or more"


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("tiny-moe", "{tp: 2, ep: 2}"),
        slow("tiny-moe", "{tp: 2, etp: 2}"),
        slow("tiny-dense", "{pp: 2}"),
        slow("tiny-dense", "{tp: 2, pp: 2}"),
    ],
)
def test_a_sharded_vllm_follows_a_trainer_on_one_rank(tmp_path, model, layout):
    report = run_forked(tmp_path / "run", f"generation.layout={layout}", "steps=1", model=model)
    assert_certified(report)
    assert len(report.sides["generation"].ranks) > 1
    assert report.refits[1].moved > 0


@pytest.mark.slow
def test_the_standard_suite_meets_every_schedule_but_graphs(tmp_path):
    report = run_forked(tmp_path / "run", "suite=standard", "model.layers=2", model="tiny-moe")
    assert_certified(report)
    observed = {it.name: it.observed["generation"] for it in report.scenarios}
    assert observed["preemption"]["preemptions"] > 0
    assert observed["warm-cache"]["cache_hit_tokens"] > 0
    assert observed["off-grid-chunks"]["prefill_chunks"] > 0
    assert "no CUDA graphs" in report.scope.not_covered["eager"]


def test_stops_prompt_logprobs_and_a_refit_with_no_optimizer_certify(tmp_path):
    with only("special-tokens", "stopping", "prompt-logprobs", "fill-cache", "same-prompts"):
        report = run_forked(tmp_path / "run", "suite=standard", "model.layers=1")
    assert_certified(report)
    scenarios = {it.name: it for it in report.scenarios}
    assert scenarios["stopping"].observed["generation"]["stops"] == 4
    assert scenarios["prompt-logprobs"].tokens.compared > 1024
    assert scenarios["same-prompts"].step == 1 and report.refits[0].moved


@pytest.mark.slow
def test_prompt_logprobs_that_take_another_path_fail(tmp_path):
    engine = "generation.engine=tests.harnesses.vllm.defects:NormalisesPromptsOtherwise"
    with only("greedy", "prompt-logprobs"):
        report = run_forked(tmp_path / "run", "suite=standard", "model.layers=1", engine)
    assert (report.verdict, report.tokens.rows_mismatched) == ("FAILED", 0)
    assert [it.name for it in report.scenarios if it.tokens.differ] == ["prompt-logprobs"]
