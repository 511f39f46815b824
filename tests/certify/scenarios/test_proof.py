"""A scenario counts only if the engine was seen to do it."""

import json
import re

import pytest
from safetensors.numpy import load_file

from certify.families import presets
from tests.faults.running import only
from tests.inline import on_both_sides, run_inline

SMALL = "suite=standard", "model.layers=1", "accuracy=false"
COMPLAINTS = {
    "left-padding": "nothing was left-padded",
    "packing": "nothing was packed",
    "arrivals": "no prefill shared a pass with a decode",
    "tied-routers": "router scores did not tie",
    "temperature": "the sampling settings changed no logprob",
    "warm-cache": "the prefix cache served less than half of the shared tokens",
    "off-grid-chunks": "no prefill was chunked",
    "preemption": "no request was preempted",
    "small-row-counts": "decoding skipped a row count from 1 to 32",
    "powers-of-two": "generation skipped a row count from 448 to 4,096",
}


def observed(report, role):
    return {scenario.name: scenario.observed[role] for scenario in report.scenarios}


def launched(report, role):
    spans = ", ".join(it["row_counts"] for it in observed(report, role).values())
    ends = re.findall(r"(\d+)(?:-(\d+))?", spans)
    return {rows for low, high in ends for rows in range(int(low), int(high or low) + 1)}


def test_a_scenario_that_did_not_happen_is_inconclusive(tmp_path):
    engine = on_both_sides("engine=tests.certify.scenarios.idle:IgnoresTheSchedule")
    with only("cold-cache", *COMPLAINTS):
        report = run_inline(tmp_path / "run", *SMALL, *engine, model="tiny-moe")
    assert report.verdict == "INCONCLUSIVE" and not report.tokens.differ
    for name, complaint in COMPLAINTS.items():
        assert f"scenario {name} did not happen: {complaint}" in report.reasons


def test_a_limit_that_is_declared_is_listed_as_not_covered(tmp_path):
    engine = "generation.engine=tests.certify.scenarios.idle:Limited"
    with only("row-counts", "small-row-counts", "preemption"):
        report = run_inline(tmp_path / "run", *SMALL, engine)
    assert report.verdict == "CERTIFIED", report.reasons
    assert "8 requests" in report.scope.not_covered["decoding at 9 to 320 rows"]


def test_standard_certifies_and_records_what_the_engine_did(tmp_path):
    report = run_inline(tmp_path / "run", *SMALL, model="tiny-moe")
    assert report.verdict == "CERTIFIED", report.reasons
    assert report.scope.not_covered.keys() == {"accuracy", "eager", "stopping", "prompt-logprobs"}
    for role, least in ("generation", 1), ("training", 2):
        rows = launched(report, role)
        assert rows >= {*range(least, 321), 512, 1024, 2048, 4096}
        assert all(any(low < it <= low * 1.17 for it in rows) for low in range(320, 4096))
    did = observed(report, "generation")
    assert did["warm-cache"]["cache_hit_tokens"] > 2048
    assert "cache_hit_tokens" not in did["cold-cache"]
    assert did["preemption"]["preemptions"] and did["off-grid-chunks"]["prefill_chunks"]
    assert did["row-counts"]["experts_used"] == 16
    assert observed(report, "training")["packing"]["packed_sequences"] == 8


@pytest.mark.slow
def test_full_certifies_to_the_end_of_the_context_and_across_an_update(tmp_path):
    report = run_inline(tmp_path / "run", "suite=full", "placement=colocated", "model.layers=2")
    assert report.verdict == "CERTIFIED", report.reasons
    assert 8192 in launched(report, "training") and report.refits[-1].moved
    assert ("same-prompts", 1) in {(scenario.name, scenario.step) for scenario in report.scenarios}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 21))
def test_a_clean_run_raises_no_false_alarm(tmp_path, seed):
    seeds = f"sampling.seed={seed}", f"model.seed={seed}"
    report = run_inline(tmp_path / "run", "suite=standard", "model.layers=1", *seeds)
    assert report.verdict == "CERTIFIED", report.reasons


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 21))
@pytest.mark.parametrize("model", ["tiny-dense", "tiny-moe", "tiny-hybrid"])
def test_depth_raises_no_false_alarm_where_a_check_has_a_threshold(tmp_path, model, seed):
    """Experts that flip make the accuracy check noisiest, and more so with each layer."""
    seeds = f"sampling.seed={seed}", f"model.seed={seed}"
    with only("tied-routers", "top-p"):
        report = run_inline(tmp_path / "run", "suite=standard", *seeds, model=model)
    print("margin", model, round(max(it.excess for it in report.operator_accuracy), 2))
    assert report.verdict == "CERTIFIED", report.reasons


def test_quick_brings_work_of_its_own_to_prompts_that_show_nothing(tmp_path):
    (prompts := tmp_path / "short.txt").write_text("a\na\n")
    thin = f"prompts={prompts}", "sampling.max_new_tokens=4", "accuracy=false"
    report = run_inline(tmp_path / "run", *on_both_sides("stack=stock"), *thin)
    assert report.verdict == "FAILED" and report.scenarios[-1].tokens.differ
    assert report.scenarios[-1].name == "random-prompts"


def test_special_tokens_are_the_models_own(tmp_path):
    ids = {"eos_token_id": [777, 555], "pad_token_id": 333}
    (tmp_path / "config.json").write_text(json.dumps(presets()["tiny-dense"] | ids))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 444}')
    with only("special-tokens"):
        run_inline(tmp_path / "run", *SMALL, "model.weights=synthetic", model=tmp_path)
    evidence = load_file(tmp_path / "run/evidence.safetensors")
    assert evidence["token_ids"][evidence["offsets"][1:] - 1][:4].tolist() == [777, 555, 444, 333]
