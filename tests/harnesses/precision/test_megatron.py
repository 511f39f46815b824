"""Recipes in Megatron-Core, on the CPU."""

import pytest

from certify.core.errors import UsageError
from certify.inputs.model import resolve_model
from certify.loading import load_config
from certify.precision.assignment import assign
from tests.harnesses.megatron.forked import run_forked
from tests.harnesses.precision.recipes import MXFP8, STORED, by_pattern, config, experts, quantised
from tests.inline import on_both_sides

INNER = [
    "precision.recipe=routed-experts-mxfp8",
    "precision.first_layers_bf16=1",
    "precision.last_layers_bf16=1",
]


def run(folder, *overrides, model="tiny-moe"):
    report = run_forked(folder / "run", "sampling.max_new_tokens=3", *overrides, model=model)
    assert report.verdict == "CERTIFIED", report.reasons
    return report


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny-dense", "qwen3-30b-a3b", "nemotron-3-nano"])
def test_the_assignment_is_that_of_megatrons_parser(tmp_path, model):
    from tests.harnesses.precision.oracle import megatrons_assignment  # It imports Megatron.

    patterns = {
        "*.layers.2.*": config({}),
        "*.layers.1?.*fc1": config(STORED, {}),
        "*shared_experts*": config({"fp8_quantization_recipe": "mxfp8"}),
        "*.local_experts.*": config({}),
        "*fc[!1]": config(MXFP8, STORED),
        "*_proj": config(STORED),
    }
    path = by_pattern(tmp_path, patterns)
    chosen = load_config(None, [f"model.name={model}", *INNER, f"precision.recipe={path}"])
    ours = assign(chosen.precision, resolve_model(chosen.model)).mxfp8
    assert ours == megatrons_assignment(chosen) and ours["generation"] != ours["training"]


def test_dedicated_sides_certify_across_two_steps(tmp_path):
    report = run(tmp_path, *INNER, "steps=2")
    assert quantised(report) == experts("1-2")
    assert [refit.moved > 0 and not refit.shared for refit in report.refits[1:]] == [True, True]


def test_native_mxfp8_is_refused_before_anything_loads(tmp_path):
    with pytest.raises(UsageError, match=r"stack=native cannot run .* has no MXFP8 matmul"):
        run(tmp_path, *INNER, *on_both_sides("stack=native"))


@pytest.mark.slow
def test_expert_parallel_ranks_share_one_model_across_two_steps(tmp_path):
    layout = on_both_sides("layout.ep=2")
    report = run(tmp_path, *INNER, *layout, "placement=colocated", "steps=2", "accuracy=true")
    assert quantised(report) == experts("1-2") and report.refits[-1].shared


@pytest.mark.slow
def test_colocated_sides_that_store_differently_build_two_models(tmp_path):
    recipe = by_pattern(tmp_path, {"*.experts.*": config(MXFP8, STORED)})
    report = run(tmp_path, f"precision.recipe={recipe}", "placement=colocated", "steps=1")
    assert quantised(report) == experts("0-3", training="bf16/mxfp8")
    assert not report.refits[-1].shared


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp: 2, etp: 2", "pp: 2"])
def test_sharded_storage_agrees_with_transformers(tmp_path, layout):
    recipe = by_pattern(tmp_path, {"*.layers.[13].*": config(STORED)})
    # Transformers cannot follow expert tensor parallelism.
    trainer = [] if "etp" in layout else ["training.engine=transformers"]
    settings = [f"precision.recipe={recipe}", f"generation.layout={{{layout}}}", "steps=1"]
    report = run(tmp_path, *settings, *trainer)
    assert [layers for _, layers in quantised(report)] == ["1, 3"] * 4


@pytest.mark.slow
def test_a_hybrid_in_mxfp8_agrees_with_transformers_across_a_step(tmp_path):
    recipe = by_pattern(tmp_path, {"*": config(STORED)})
    settings = [f"precision.recipe={recipe}", "training.engine=transformers", "accuracy=true"]
    report = run(tmp_path, *settings, "steps=1", model="tiny-hybrid")
    modules = {module for module, _ in quantised(report)}
    assert {"mixer.in_proj", "mlp.experts.linear_fc1", "mlp.shared_experts.linear_fc2"} < modules
