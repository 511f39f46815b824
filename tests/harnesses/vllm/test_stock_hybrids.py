"""vLLM's own recurrent layers, against stock Transformers."""

import pytest

from certify.core.errors import UsageError
from tests import checkpoints
from tests.faults.running import only
from tests.harnesses.vllm.forked import run_forked
from tests.inline import on_both_sides

pytestmark = pytest.mark.slow
SCHEDULES = "generation-vs-scoring", "off-grid-chunks", "preemption"


def run(folder, *overrides, model):
    settings = *on_both_sides("stack=stock"), "accuracy=true", *overrides
    return run_forked(folder / "run", *settings, model=model, trainer="transformers")


def assert_rounding_alone(report):
    assert report.verdict == "FAILED" and report.control.mismatched, report.error
    assert report.accuracy and all(it.error <= it.limit for it in report.accuracy)


def test_mamba_keeps_its_states_through_chunks_and_preemption(tmp_path):
    with only(*SCHEDULES):
        settings = "suite=standard", "model.layers=5", "precision.dtype=fp32"
        report = run(tmp_path, *settings, model="tiny-hybrid")
    assert {it.name for it in report.scenarios} == set(SCHEDULES)
    assert report.verdict == "FAILED" and report.metrics.max_abs_diff < 1e-3


def test_the_delta_rule_takes_a_refit(tmp_path):
    """On a CPU, vLLM has it only in BF16."""
    with only(*SCHEDULES):
        settings = "suite=standard", "model.layers=2", "steps=1"
        report = run(tmp_path, *settings, model="tiny-deltanet-dense")
    assert_rounding_alone(report)
    assert report.metrics.max_abs_diff < 0.1
    assert report.refits[-1].moved and not any(it.differing for it in report.refits)


def test_an_unknown_hybrid_gets_a_verdict_and_a_module(tmp_path):
    checkpoints.save("qwen3_next", tmp_path / "model")
    report = run(tmp_path, "explain=true", model=tmp_path / "model")
    assert_rounding_alone(report)
    assert report.divergence.layer == 0


@pytest.mark.parametrize(
    ("model", "setting", "message"),
    [
        ("tiny-hybrid", "steps=1", "a refit cannot be checked"),
        ("tiny-hybrid", "generation.options.enable_prefix_caching=true", "On a CPU"),
        ("tiny-deltanet", "precision.dtype=fp32", "only in BF16"),
    ],
)
def test_what_it_cannot_run_is_refused(tmp_path, model, setting, message):
    with pytest.raises(UsageError, match=message):
        run(tmp_path, setting, model=model)
