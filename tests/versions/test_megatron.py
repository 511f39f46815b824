"""This environment's Megatron-Core trains, and Transformers generates."""

import pytest

from certify.core.errors import UsageError
from harnesses.limits.megatron import version
from tests.faults.running import only
from tests.harnesses.megatron.forked import on_ranks, run_forked
from tests.harnesses.megatron.test_context import (  # noqa: F401
    test_a_jobs_own_slices_have_the_logits_of_one_rank,
)
from tests.harnesses.megatron.test_own_families import each_family, saved  # noqa: F401
from tests.harnesses.megatron.test_own_job import (  # noqa: F401
    test_a_mask_or_autocast_that_would_matter_is_refused,
    test_auxiliary_losses_and_their_gradients_match_megatrons,
    test_overlap_param_gather_changes_no_weight,
    test_recomputation_changes_no_gradient,
    test_routes_are_recorded_and_replayed_as_megatron_does,
    test_what_the_kernels_would_ignore_is_refused,
)
from tests.versions import common

pytestmark = pytest.mark.slow


def run(folder, *overrides, model):
    return run_forked(folder / "run", "generation.engine=transformers", *overrides, model=model)


@common.MODELS
def test_a_step_certifies(tmp_path, model, layers):
    common.assert_certified_through_a_step(run(tmp_path, layers, "steps=1", model=model))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("tiny-hybrid", "{cp: 2}"),
        ("tiny-moe", "{tp: 2, ep: 2, sequence_parallel: true}"),
        ("tiny-dense", "{pp: 2}"),
    ],
    ids=["cp", "tp-ep", "pp"],
)
def test_ranks_certify_padded_and_packed(tmp_path, model, layout):
    settings = f"training.layout={layout}", "suite=standard", "steps=1"
    with only("generation-vs-scoring", "packing"):
        layers = f"model.layers={2 if 'pp' in layout else 3}"
        report = run(tmp_path, *settings, layers, model=model)
    common.assert_certified(report)
    assert "packing" in {scenario.name for scenario in report.scenarios}


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"tp": 2, "sequence_parallel": True}], ids=str)
def test_a_jobs_own_blocks_have_the_gradients_of_transformers(tmp_path, saved, sizes):  # noqa: F811
    """Releases differ in which gradients they sum over TP."""
    on_ranks(tmp_path, 2, each_family, saved, sizes, ["gpt-oss", "moonlight", "qwen3.5-moe"])


def test_stock_fails(tmp_path):
    common.assert_failed(run(tmp_path, *common.STOCK, model="tiny-moe"))


@pytest.mark.skipif(version() not in ("0.18.2", "0.20.1"), reason="this release generates")
def test_an_older_release_does_not_generate(tmp_path):
    with pytest.raises(UsageError, match=f"megatron-core {version()} can only train"):
        run_forked(tmp_path / "run")
