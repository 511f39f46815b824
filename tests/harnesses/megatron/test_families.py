"""The families with unusual blocks, from Transformers to Megatron as a trainer."""

import numpy as np
import pytest

from certify.core.errors import UsageError
from certify.protocol import Job, Schedule
from harnesses import tracing
from harnesses.megatron import MegatronHarness
from harnesses.transformers import TransformersHarness
from tests.faults.running import only
from tests.harnesses.megatron.families import build
from tests.harnesses.megatron.forked import (
    assert_certified,
    layout,
    on_ranks,
    run_forked,
    run_small,
    small_config,
)
from tests.harnesses.megatron.test_gradients import REQUESTS, loaded
from tests.versions.common import assert_certified_through_a_step

pytestmark = pytest.mark.slow
ONE_RANK = "generation.engine=transformers"
SP = {"tp": 2, "sequence_parallel": True}
# Enough of each preset's layers to have every block.
LAYERS = {
    "tiny-latent-experts": 3,
    "tiny-gpt-oss": 2,
    "tiny-mla": 2,
    "tiny-deltanet": 2,
    "tiny-deltanet-dense": 2,
}


def run(folder, model, *settings):
    return run_small(
        folder / "run", ONE_RANK, f"model.layers={LAYERS[model]}", *settings, model=model
    )


@pytest.mark.parametrize("model", LAYERS)
def test_a_preset_is_right_and_certifies_through_a_step(tmp_path, model):
    report = run(tmp_path, model, "steps=1", "accuracy=true")
    assert_certified_through_a_step(report)
    assert report.accuracy and all(0 < it.error <= it.limit for it in report.accuracy)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("tiny-latent-experts", SP | {"ep": 2}),
        ("tiny-gpt-oss", {"tp": 2, "ep": 2}),
        ("tiny-gpt-oss", {"cp": 2, "pp": 2}),
        ("tiny-mla", SP | {"etp": 2}),
        ("tiny-mla", {"cp": 2, "pp": 2, "ep": 2}),
        ("tiny-deltanet", SP | {"cp": 2, "ep": 2}),
        ("tiny-deltanet-dense", {"pp": 2}),
    ],
    ids=str,
)
def test_ranks_certify_through_a_step(tmp_path, model, sizes):
    assert_certified_through_a_step(run(tmp_path, model, "steps=1", *layout("training", **sizes)))


@pytest.mark.parametrize("model", ["tiny-gpt-oss", "tiny-mla", "tiny-deltanet"])
def test_packed_sequences_certify_across_ranks(tmp_path, model):
    with only("generation-vs-scoring", "packing"):
        report = run(tmp_path, model, "suite=standard", "training.layout.cp=2")
    assert_certified(report)
    assert "packing" in {scenario.name for scenario in report.scenarios}


def compare_traces(rank):
    watched = {request.id: len(request.sequence) for request in REQUESTS}
    for model, layers in LAYERS.items():
        config, hashes = small_config(ONE_RANK, f"model.layers={layers}", model=model), []
        for kind, role in (TransformersHarness, "generation"), (MegatronHarness, "training"):
            job = Job(REQUESTS, config.sampling, Schedule(3))
            trace = tracing.trace(loaded(kind, config, role, rank), "score", job, watched)
            order = np.lexsort(trace["rows"][:, 1:].T)
            rows = zip(trace["points"], trace["hashes"][:, order], trace["seen"], strict=True)
            hashes.append({point[:2]: it.tolist() for point, it, seen in rows if seen.all()})
        theirs, ours = hashes
        # That matmul has no module in Megatron.
        assert {point[1] for point in theirs if ours.get(point) != theirs[point]} <= {"shared_gate"}
        assert len(ours) > 20


def test_a_trace_has_the_points_of_transformers(tmp_path):
    on_ranks(tmp_path, 1, compare_traces)


@pytest.mark.parametrize("family", ["latent-experts", "gpt-oss", "moonlight", "qwen3.5-moe"])
def test_a_saved_checkpoint_certifies_and_is_right(tmp_path, family):
    build(family).save_pretrained(tmp_path / "model", max_shard_size="200KB")
    report = run_forked(tmp_path / "run", ONE_RANK, "accuracy=true", model=tmp_path / "model")
    assert_certified(report)


@pytest.mark.parametrize("model", ["tiny-latent-experts", "tiny-gpt-oss"])
def test_megatron_generates_and_takes_a_refit(tmp_path, model):
    settings = "generation.engine=megatron", "generation.layout.ep=2", "steps=1"
    assert_certified_through_a_step(run(tmp_path, model, *settings, "training.engine=transformers"))


@pytest.mark.parametrize(
    ("model", "operator", "sizes"),
    [
        ("tiny-latent-experts", "combine", SP),
        ("tiny-gpt-oss", "clamped_swiglu", {}),
        ("tiny-mla", "attention", SP),
        ("tiny-mla", "grouped_linear", {}),
        ("tiny-deltanet", "delta_rule", {"tp": 2}),
        ("tiny-deltanet-dense", "sigmoid_gate", {}),
    ],
    ids=str,
)
def test_a_faulty_operator_is_named(tmp_path, model, operator, sizes):
    fault = f"training.kernels.{operator}=tests.harnesses.megatron.families:larger_{operator}"
    report = run(tmp_path, model, "explain=true", fault, *layout("training", **sizes))
    assert report.divergence.operator == operator


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("tiny-gemma", [ONE_RANK], "norms after blocks.*engine=megatron does not load"),
        ("tiny-mla", [], "no cache for latent attention"),
        ("tiny-deltanet", [], "no cache for the delta rule"),
        ("tiny-gpt-oss", [ONE_RANK, "training.stack=stock"], "sinks.*training.stack=invariant"),
        ("tiny-mla", [ONE_RANK, "training.stack=native"], "latent attention.*stack=native"),
        ("tiny-gpt-oss", [ONE_RANK, "training.layout.etp=2"], "cannot cut biased experts"),
        ("tiny-deltanet", [ONE_RANK, "training.layout.cp=3"], "delta rule's 4 key heads"),
    ],
    ids=str,
)
def test_another_pairing_says_what_is_missing(tmp_path, model, settings, message):
    with pytest.raises(UsageError, match=message):
        run_forked(tmp_path / "run", *settings, model=model)
