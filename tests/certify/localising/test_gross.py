"""Among kernels that all differ by rounding, the first large difference is the one traced."""

from unittest import mock

import pytest
import torch

from certify.localising import gross
from harnesses.tracing.sketches import sketch_rows
from tests.certify.localising.faults import with_yarn
from tests.certify.localising.test_localise import OWN, explain
from tests.faults.running import only

GROSS = "the gap is far beyond rounding"


def among_stock_kernels(folder, engine, *overrides, **options):
    stock = "training.stack=stock", f"training.engine={OWN}{engine}"
    found = explain(folder, *stock, *overrides, **options).divergence
    assert found.notes[0].startswith(GROSS) and found.trigger is None
    return found


def test_a_dropped_yarn_factor_is_traced_past_the_norms_rounding(tmp_path):
    found = among_stock_kernels(tmp_path, "DropsYarnsFactor", *with_yarn(tmp_path))
    assert (found.layer, found.operator, found.fused) == (0, "attention", ["rope", "attention"])
    assert found.notes[1].endswith("bits also differ at rms_norm in layer 0")


@pytest.mark.slow
def test_it_is_said_where_the_first_difference_is_the_large_one(tmp_path):
    settings = *with_yarn(tmp_path), "generation.stack=stock"
    found = among_stock_kernels(tmp_path, "DropsYarnsFactor", *settings)
    assert (found.layer, found.operator) == (0, "attention")


@pytest.mark.slow
def test_wrong_experts_are_told_from_flipped_routing(tmp_path):
    found = among_stock_kernels(tmp_path, "MixesUpItsExperts", model="tiny-moe")
    assert (found.layer, found.operator) == (1, "experts")


@pytest.mark.slow
def test_an_error_in_the_head_is_seen_in_the_logprobs(tmp_path):
    found = among_stock_kernels(tmp_path, "ScalesItsLogits")
    assert (found.layer, found.fused) == (None, ["linear", "logprobs"])


@pytest.mark.slow
def test_an_error_in_a_later_scenario_is_not_hidden_by_rounding_in_the_first(tmp_path):
    with only("generation-vs-scoring", "left-padding"):
        found = among_stock_kernels(tmp_path, "WrongUnderLeftPadding", "suite=standard")
    assert (found.scenario, found.layer, found.operator) == ("left-padding", 1, "linear")
    assert found.modules["training"].endswith("up_proj")


@pytest.mark.parametrize("model", ["tiny-moe", pytest.param("tiny-hybrid", marks=pytest.mark.slow)])
def test_rounding_alone_is_no_gross_error(tmp_path, model):
    """Whatever the gap, every operator is measured. Some rows go to other experts."""
    with mock.patch.object(gross, "_gap", return_value=1.0):
        found = explain(tmp_path, "training.stack=stock", "model.layers=4", model=model).divergence
    assert found.layer == 0 and GROSS not in str(found.notes)


def test_sketches_add_up_over_shards_and_keep_distances():
    rows = torch.randn(2, 200, 200, generator=torch.Generator().manual_seed(0))
    first, second = rows[0], rows[0] + 0.1 * rows[1]
    whole = sketch_rows(first)
    shards = sketch_rows(first[:, :75]) + sketch_rows(first[:, 75:], 75)
    torch.testing.assert_close(shards, whole)
    distances = (sketch_rows(second) - whole).norm(dim=1) / whole.norm(dim=1)
    assert 0.09 < distances.median() < 0.11
