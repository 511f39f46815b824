"""Whole runs with a recipe, on Transformers."""

import pytest

from certify.core.errors import UsageError
from tests.end_to_end.command import certify, run
from tests.harnesses.precision.recipes import (
    MXFP8,
    STORED,
    by_pattern,
    config,
    experts,
    formats,
    quantised,
)
from tests.inline import on_both_sides, run_inline

FAULTY = "tests.harnesses.precision.faulty"
SHORT = ["sampling.max_new_tokens=3", "accuracy=false"]
ROUTED = "precision.recipe=routed-experts-mxfp8"
ONE_LAYER = ["precision.first_layers_bf16=1", "precision.last_layers_bf16=2"]
TWO_MODELS = ["placement=colocated", "steps=1"]


def run_moe(folder, *overrides):
    return run_inline(folder / "run", *SHORT, *overrides, model="tiny-moe")


def recipe(folder, patterns):
    return f"precision.recipe={by_pattern(folder, patterns)}"


def test_tiny_moe_certifies_across_two_steps_and_is_as_right_as_stock(tmp_path):
    report = run_moe(
        tmp_path, ROUTED, *ONE_LAYER, "placement=colocated", "steps=2", "accuracy=true"
    )
    assert report.verdict == "CERTIFIED" and report.accuracy[0].error > 0
    assert quantised(report) == experts("1")
    assert formats(report)["mlp.experts.linear_fc1", "0, 2-3"] == ("bf16/bf16", "bf16/bf16")
    # More tensors moved than there are outside the quantised layer's experts.
    assert all(refit.moved > refit.tensors - 16 * 3 for refit in report.refits[1:])
    assert any("MXFP8 matmuls are emulated" in note for note in report.scope.substitutions)
    for format in "text", "markdown", "html":
        assert "computes in mxfp8" in certify("show", tmp_path / "run", "--format", format).stdout


@pytest.mark.slow
def test_the_shipped_config_certifies_in_dedicated_processes_and_verifies(tmp_path):
    report = run(tmp_path / "run", "mxfp8-tiny-moe")
    assert [refit["shared"] for refit in report["refits"]] == [False] * 3
    assert certify("verify", tmp_path / "run", "--config", "mxfp8-tiny-moe").returncode == 0


@pytest.mark.parametrize("training, generation", [(MXFP8, STORED), (STORED, MXFP8)])
def test_a_refit_follows_the_destination_and_storage_moves_no_bit(tmp_path, training, generation):
    setting = recipe(tmp_path, {"*.layers.1.*": config(training, generation)})
    report = run_inline(tmp_path / "run", *SHORT, setting, *TWO_MODELS)
    assert report.verdict == "CERTIFIED" and not report.refits[1].shared
    sides = ("mxfp8/mxfp8", "bf16/mxfp8")[:: 1 if generation is STORED else -1]
    assert list(quantised(report).values()) == [sides] * 4
    assert sum(group.differs for group in report.precision.modules) == 4


def test_a_refit_that_misses_the_storage_fails_and_names_a_tensor(tmp_path):
    setting = recipe(tmp_path, {"*.layers.1.*.experts.*": config(MXFP8, STORED)})
    engines = on_both_sides(f"engine={FAULTY}:KeepsStaleStorage")
    report = run_moe(tmp_path, setting, *TWO_MODELS, *engines)
    assert report.verdict == "FAILED"
    assert (report.divergence.layer, report.divergence.operator) == (1, "refit")


@pytest.mark.parametrize("asked", [True, False], ids=["by the recipe", "unasked"])
def test_a_layer_quantised_on_one_side_fails_and_is_traced(tmp_path, asked):
    if asked:
        setting = recipe(tmp_path, {"*.layers.2.*.experts.linear_fc2": config({}, STORED)})
    else:
        setting = f"generation.engine={FAULTY}:QuantisesALayerUnasked"
    report = run_moe(tmp_path, setting, "explain=true")
    assert report.verdict == "FAILED" and report.tokens.mismatched
    assert (report.divergence.layer, report.divergence.operator) == (2, "grouped_linear")
    assert (
        "mlp.experts.linear_fc2 of layer 2 computes in mxfp8 in generation, and in bf16 in training"
    ) in report.reasons
    assert bool(report.precision.unapplied) != asked


def test_equal_bits_prove_nothing_if_both_sides_ignore_the_recipe(tmp_path):
    engines = on_both_sides(f"engine={FAULTY}:IgnoresTheRecipe")
    report = run_moe(tmp_path, ROUTED, *ONE_LAYER, *engines)
    assert report.verdict == "INCONCLUSIVE" and not report.tokens.differ
    assert report.reasons[0] == (
        "generation does not follow the recipe in 2 modules, first "
        "decoder.layers.1.mlp.experts.linear_fc1"
    )


@pytest.mark.parametrize("bound, verdict", [(0.5, "WITHIN_TOLERANCE"), (1e-9, "FAILED")])
def test_tolerance_gates_mxfp8_generation_against_bf16_training(tmp_path, bound, verdict):
    report = run_moe(
        tmp_path, f"{ROUTED}-generation", *ONE_LAYER, f"tolerance.gen_kl_error={bound}"
    )
    assert report.verdict == verdict
    assert quantised(report) == experts("1", training="bf16/bf16")
    assert certify("verify", tmp_path / "run").returncode == 1


def test_a_run_without_a_recipe_has_an_audit_too(tmp_path):
    report = run_inline(tmp_path / "run", *SHORT, "precision.dtype=fp32")
    assert list(formats(report).values()) == [("fp32/fp32", "fp32/fp32")] * 4


@pytest.mark.parametrize(
    "setting, message",
    [
        ("training.stack=stock", "training.stack=stock cannot run precision.recipe"),
        ("training.kernels.experts=harnesses.kernels:experts", "would bypass precision.recipe"),
        ("precision.dtype=fp32", "needs precision.dtype=bf16"),
    ],
)
def test_settings_that_would_miss_the_recipe_are_refused(tmp_path, setting, message):
    with pytest.raises(UsageError, match=message):
        run_moe(tmp_path, ROUTED, setting)
    assert not (tmp_path / "run").exists()
