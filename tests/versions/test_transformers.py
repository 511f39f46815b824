"""This environment's Transformers generates, trains, and is the float32 reference."""

import pytest

from tests.faults.running import only
from tests.harnesses.transformers.test_block_runs import PRESETS, each_block_once
from tests.harnesses.transformers.test_blocks import (  # noqa: F401
    test_a_multimodal_class_has_the_bits_of_its_text_model_and_refuses_images,
    test_it_is_close_to_stock_and_decodes_with_the_bits_of_prefill,
)
from tests.harnesses.transformers.test_own_job import (  # noqa: F401
    test_a_mask_alone_counts_the_cached_tokens_and_may_be_positional,
    test_layers_may_be_wrapped_for_checkpointing_before_or_after,
)
from tests.inline import run_inline
from tests.versions import common

pytestmark = pytest.mark.slow


@common.MODELS
def test_a_step_certifies_and_is_right(tmp_path, model, layers):
    report = run_inline(tmp_path / "run", layers, "steps=1", "placement=colocated", model=model)
    common.assert_certified_through_a_step(report)
    assert report.operator_accuracy


@pytest.mark.parametrize("model", ["tiny-mistral", "tiny-mixtral", "tiny-glm"])
def test_a_familys_own_modules_get_the_kernels(tmp_path, model):
    with only("generation-vs-scoring"):
        common.assert_certified(run_inline(tmp_path / "run", "model.layers=2", model=model))


@pytest.mark.parametrize("model", PRESETS)
def test_the_reference_holds_each_block_to_float32(tmp_path, model):
    with only("generation-vs-scoring"):
        report = run_inline(tmp_path / "run", each_block_once(model), model=model)
    common.assert_certified(report)
    assert {it.operator for it in report.operator_accuracy} >= PRESETS[model]


@pytest.mark.parametrize("model", ["tiny-hybrid", "tiny-deltanet-dense"])
def test_a_hybrids_states_survive_every_schedule(tmp_path, model):
    with only("arrivals", "off-grid-chunks", "preemption", "packing", "left-padding"):
        report = run_inline(tmp_path / "run", "suite=standard", "model.layers=3", model=model)
    common.assert_certified(report)
    assert len(report.scenarios) == 5


@common.MODELS
def test_stock_fails(tmp_path, model, layers):
    common.assert_failed(run_inline(tmp_path / "run", *common.STOCK, layers, model=model))
