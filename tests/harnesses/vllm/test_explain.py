"""Localising with vLLM on one side and another engine on the other."""

import pytest

from tests.certify.localising.faults import with_yarn
from tests.harnesses.vllm.forked import run_forked
from tests.inline import on_both_sides

pytestmark = pytest.mark.slow


def explain(folder, *overrides, **options):
    report = run_forked(folder / "run", "explain=true", "model.layers=2", *overrides, **options)
    assert report.verdict == "FAILED" and "explain" not in report.scope.not_covered
    return report.divergence


def test_its_own_fused_norm_is_found_though_the_trainer_differs_earlier(tmp_path):
    """As in vLLM 0.26.0 on a GPU."""
    engine = "generation.engine=tests.harnesses.vllm.defects:NormChangesAt256Rows"
    found = explain(tmp_path, engine, "generation.stack=stock", trainer="transformers")
    assert (found.layer, found.operator, found.inconsistent) == (0, "rms_norm", ["generation"])
    assert found.modules == {"generation": "model.layers.0.post_attention_layernorm"}
    assert found.trigger == "at 256 rows or more"


def test_a_kernel_inside_its_experts_is_compared_with_megatrons(tmp_path):
    fault = "generation.kernels.swiglu=tests.faults.arithmetic:swiglu_rounded_twice"
    found = explain(tmp_path, fault, model="tiny-moe")
    assert (found.layer, found.operator, found.inconsistent) == (0, "swiglu", [])


def test_every_layer_is_seen_to_agree_before_a_fault_in_the_head(tmp_path):
    fault = "training.engine=tests.faults.engines:Float32Head"
    found = explain(tmp_path, fault, trainer="transformers")
    assert (found.layer, found.operator, found.fused, found.spread) == (None, "linear", [], [0, 0])


def test_a_trainer_that_drops_yarns_factor_is_found_among_stock_kernels(tmp_path):
    fault = "training.engine=tests.certify.localising.faults:DropsYarnsFactor"
    stock = *on_both_sides("stack=stock"), *with_yarn(tmp_path)
    found = explain(tmp_path, fault, *stock, trainer="transformers")
    assert (found.layer, found.operator) == (0, "attention")
    assert found.notes[0].startswith("the gap is far beyond rounding")
