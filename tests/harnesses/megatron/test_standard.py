"""What the checks of `standard` ask of Megatron beyond its schedules."""

import pytest

from tests.faults.catalogue import BOTH, REFIT, kernel
from tests.faults.running import only
from tests.harnesses.megatron.forked import run_forked

SHARDED = "training.layout={tp: 2, pp: 2, sequence_parallel: true}"
BRIEFLY = "generation.engine=transformers", "accuracy=true", "sampling.max_new_tokens=2"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny-moe", "tiny-hybrid"])
def test_only_the_wrong_operator_is_named_on_a_sharded_trainer(tmp_path, model):
    wrong = kernel(BOTH, "attention", "attention_with_a_larger_scale")
    report = run_forked(tmp_path / "run", SHARDED, *BRIEFLY, *wrong, model=model)
    checks = {it.operator: it.excess > 1 for it in report.operator_accuracy}
    assert (report.verdict, report.tokens.differ) == ("FAILED", False)
    assert checks.keys() >= {"rms_norm", "linear", "row_parallel_linear", "route", "experts"}
    assert [name for name, beyond in checks.items() if beyond] == ["attention"]


def test_the_engine_stops_and_takes_a_refit_with_no_optimizer(tmp_path):
    with only("stopping", "generation-vs-scoring", REFIT):
        report = run_forked(tmp_path / "run", "suite=standard", "model.layers=1")
    assert report.verdict == "CERTIFIED", report.reasons
    assert report.scenarios[1].observed["generation"]["stops"] == 4
    assert [(it.moved, it.trained) for it in report.refits] == [(report.refits[0].tensors, False)]
