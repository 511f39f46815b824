"""Localising in Megatron's own layers, and across its ranks."""

from importlib.util import find_spec

import pytest

from tests.harnesses.megatron.forked import run_forked
from tests.inline import on_both_sides

pytestmark = pytest.mark.skipif(not find_spec("megatron"), reason="needs Megatron-Core")
OWN = "tests.certify.localising.faults:"
STOCK = [
    *on_both_sides("stack=stock"),
    *on_both_sides("kernels.attention=harnesses.kernels:attention"),
]


def explain(folder, *overrides, **options):
    report = run_forked(folder / "run", "explain=true", *overrides, **options)
    assert report.verdict == "FAILED" and "explain" not in report.scope.not_covered
    return report.divergence


@pytest.mark.slow
def test_a_stock_module_is_called_again_to_find_its_trigger(tmp_path):
    engines = on_both_sides("engine=tests.harnesses.megatron.defects:SplitsFewRows")
    found = explain(tmp_path, *STOCK, *engines)
    assert (found.layer, found.operator) == (1, "row_parallel_linear")
    assert found.modules["generation"] == "decoder.layers.1.self_attention.linear_proj"
    assert (found.inconsistent, found.trigger) == (["generation"], "at 65 rows or fewer")


@pytest.mark.slow
def test_stock_experts_are_seen_as_one_operator(tmp_path):
    engine = "training.engine=tests.harnesses.megatron.defects:RoundsExpertsOtherwise"
    found = explain(tmp_path, *STOCK, engine, model="tiny-moe")
    assert (found.layer, found.operator, found.inconsistent) == (2, "experts", [])
    assert found.fused == ["grouped_linear", "swiglu", "combine"]


def test_column_shards_are_compared_with_whole_rows(tmp_path):
    fault = "generation.kernels.swiglu=tests.faults.arithmetic:swiglu_rounded_twice"
    found = explain(tmp_path, "generation.layout.tp=2", "training.engine=transformers", fault)
    assert (found.layer, found.operator, found.inconsistent) == (0, "swiglu", [])
    assert found.modules == {"generation": "decoder.layers.0.mlp", "training": "model.layers.0.mlp"}


@pytest.mark.slow
def test_rows_are_followed_through_stages_and_sequence_slices(tmp_path):
    layout = "training.layout={tp: 2, pp: 2, ep: 2, sequence_parallel: true}"
    fault = "training.kernels.combine=tests.faults.arithmetic:combine_in_pairs"
    found = explain(tmp_path, layout, "generation.engine=transformers", fault, model="tiny-moe")
    assert (found.layer, found.operator, found.inconsistent) == (0, "combine", [])
    assert "grouped_linear" in found.fused


@pytest.mark.slow
def test_ranks_that_disagree_are_named(tmp_path):
    fault = "generation.kernels.linear=tests.faults.kernels:linear_on_later_ranks"
    found = explain(tmp_path, "generation.layout.dp=4", "training.engine=transformers", fault)
    assert (found.layer, found.operator, found.inconsistent) == (0, "linear", ["generation"])
    assert found.trigger == "at rank 2 or higher of generation"


@pytest.mark.slow
def test_a_gross_error_is_measured_across_column_shards(tmp_path):
    fault = f"training.engine={OWN}MixesUpItsExperts", "training.stack=stock"
    found = explain(tmp_path, *fault, "generation.layout.tp=2", "model.layers=2", model="tiny-moe")
    assert (found.layer, found.operator) == (1, "experts")
    assert found.notes[0].startswith("the gap is far beyond rounding")


@pytest.mark.slow
def test_a_module_that_cannot_be_called_again_is_tested_by_prefills(tmp_path):
    engines = on_both_sides("engine=tests.harnesses.megatron.defects:SplitsFewRows")
    found = explain(tmp_path, *STOCK, *engines, "generation.layout.dp=2", "model.layers=2")
    assert (found.layer, found.operator) == (1, "row_parallel_linear")
    assert found.trigger == "at 64 rows or fewer"  # Its passes are padded to multiples of 64.
