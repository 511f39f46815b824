"""Nemotron-H hybrids in vLLM, whose own invariant mode refuses Mamba."""

import pytest

from certify.core.errors import UsageError
from tests.faults.running import only
from tests.harnesses.vllm.forked import run_forked

STATEFUL = "arrivals", "off-grid-chunks", "preemption", "tied-routers"


def run(folder, *overrides, **options):
    return run_forked(folder / "run", *overrides, model="tiny-hybrid", **options)


def certified(folder, *overrides, **options):
    report = run(folder, *overrides, **options)
    assert report.verdict == "CERTIFIED", (report.reasons, report.error)
    return report


def test_states_survive_every_schedule_and_agree_with_megatron(tmp_path):
    with only(*STATEFUL):
        report = certified(tmp_path, "suite=standard", "model.layers=5")
    assert {scenario.name for scenario in report.scenarios} == set(STATEFUL)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["{tp: 2, ep: 2}", "{pp: 2}"])
def test_a_step_is_refitted_into_another_layout(tmp_path, layout):
    with only("generation-vs-scoring"):
        report = certified(tmp_path, f"generation.layout={layout}", "steps=1")
    assert report.refits[-1].moved > report.refits[-1].tensors / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("stack=native", "is a hybrid, which vLLM's batch-invariant mode refuses"),
        ("layout.pp=4", "a pipeline stage without attention or experts"),
        ("options.enable_prefix_caching=true", "cached prefixes of a hybrid"),
        ("options.mamba_ssm_cache_dtype=bfloat16", "mamba_ssm_cache_dtype other than float32"),
    ],
)
def test_what_is_not_covered_is_refused(tmp_path, setting, message):
    with pytest.raises(UsageError, match=message):
        run(tmp_path, f"generation.{setting}")
