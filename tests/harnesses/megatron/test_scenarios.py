"""Schedules, stacks and routing in Megatron's real engine."""

import pytest
from safetensors.numpy import load_file

from certify.report import EVIDENCE_FILE
from tests.faults.running import only
from tests.harnesses.megatron.forked import (
    OUR_ATTENTION,
    assert_certified,
    layouts,
    run_forked,
    run_small,
)
from tests.inline import on_both_sides

slow = pytest.mark.slow
STOCK = [*on_both_sides("stack=stock"), f"generation.{OUR_ATTENTION}"]
SCHEDULES = "off-grid-chunks", "preemption", "packing", "shared-prefix", "tied-routers"


def observed(report, name, role="generation"):
    return next(it for it in report.scenarios if it.name == name).observed[role]


@pytest.mark.parametrize(
    "more",
    [
        pytest.param([], id="one-rank"),
        pytest.param(["generation.options.async_sched_mode=legacy"], id="legacy", marks=slow),
        pytest.param(layouts(pp=2), id="pp", marks=slow),
        pytest.param(layouts(ep=2), id="ep", marks=slow),
        pytest.param(layouts(tp=2, sequence_parallel=True), id="sp", marks=slow),
    ],
)
def test_chunks_preemption_and_packing_happen_and_change_no_bit(tmp_path, more):
    settings = "suite=standard", "model.layers=2", "placement=colocated", *more
    with only(*SCHEDULES):
        report = run_forked(tmp_path / "run", *settings, model="tiny-moe")
    assert_certified(report)
    assert {it.name for it in report.scenarios} == set(SCHEDULES)
    assert observed(report, "off-grid-chunks")["prefill_chunks"] > 0
    assert observed(report, "preemption")["preemptions"] > 0
    assert observed(report, "packing", "training")["packed_sequences"] > 0


@slow
def test_the_standard_suite_certifies(tmp_path):
    settings = "suite=standard", "model.layers=2", "accuracy=true"
    report = run_forked(tmp_path / "run", *settings, model="tiny-moe")
    assert_certified(report)
    assert observed(report, "warm-cache")["cache_hit_tokens"] > 0


@slow
def test_stock_fails_flips_experts_and_lists_what_stood_in(tmp_path):
    report = run_forked(tmp_path / "run", *STOCK, "accuracy=true", "steps=1", model="tiny-moe")
    assert report.verdict == "FAILED" and report.error is None
    assert report.tokens.mismatched > 0 and report.routing.flipped > 0
    assert report.accuracy[0].error <= report.accuracy[0].limit and report.refits[1].moved
    listed = " ".join(report.scope.substitutions)
    assert "attention" in listed and "local layers" in listed


@pytest.mark.parametrize("stack", ["stock", "invariant"])
def test_replay_makes_scoring_take_the_experts_of_generation(tmp_path, stack):
    settings = *STOCK, f"training.stack={stack}", "router_replay=true", "model.layers=2"
    report = run_forked(tmp_path / "run", *settings, model="tiny-moe")
    assert report.routing.replayed and report.routing.compared > 0 == report.routing.flipped
    assert report.verdict == "FAILED"  # Replay hides no other difference.
    assert any("replay" in it for it in report.scope.substitutions)


@slow
def test_recomputed_layers_change_no_bit(tmp_path):
    options = "granularity=full", "method=uniform", "num_layers=1"
    recompute = [f"training.options.recompute_{it}" for it in options]
    report = run_small(tmp_path / "run", *recompute, "steps=1", model="tiny-moe")
    assert_certified(report)
    assert report.refits[1].moved > report.refits[1].tensors / 2


def test_stock_is_judged_by_the_logprobs_that_the_engine_returns(tmp_path):
    faulty = "generation.engine=tests.harnesses.megatron.faulty:ReturnsOtherLogprobs"
    report = run_small(tmp_path / "run", *STOCK, "sampling.temperature=0.7")
    run_small(tmp_path / "off", *STOCK, "sampling.temperature=0.7", faulty)
    right, off = (load_file(tmp_path / name / EVIDENCE_FILE) for name in ("run", "off"))
    assert (right["generation_digests"] == off["generation_digests"]).all()
    assert (right["generation_logprobs"] != off["generation_logprobs"])[right["mask"]].all()
    assert any("draws each token" in it for it in report.scope.unlike_a_job)
