"""A recipe for a cluster, scaled down, on the real engines."""

import pytest

from tests.certify.frameworks.nemo_rl.samples import (
    BASE,
    ON_VLLM,
    OUR_KERNELS,
    TRAINING,
    VLLM,
    ZERO,
    child,
)
from tests.end_to_end.command import certify, run

TINY = [
    "policy.model_name=tiny-moe",
    f"{TRAINING}.expert_model_parallel_size=1",
    "policy.generation.max_new_tokens=6",
    *OUR_KERNELS,
]


@pytest.mark.slow
def test_a_megatron_recipe_runs_and_the_report_says_what_was_scaled(tmp_path):
    arguments = [child(tmp_path, "accuracy: false"), ZERO, *TINY]
    report = run(tmp_path / "run", *arguments)
    assert (report["verdict"], report["config"]["placement"]) == ("CERTIFIED", "colocated")
    assert "megatron-core" in report["sides"]["generation"]["versions"]
    assert report["config"]["generation"]["options"]["enable_chunked_prefill"] is False
    changes = "\n".join(report["scope"]["substitutions"])
    for change in (
        'policy.model_name is "tiny-moe", not "acme/sparse-30B-A3B"',
        "expert_model_parallel_size is 1, not 8",
        'training.stack is "invariant", not "native"',
        "in place of a cluster of 4 × 8 GPUs",
        "batch_invariant_backend=te_native",
    ):
        assert change in changes


@pytest.mark.slow
def test_a_vllm_recipe_runs_with_its_sampling(tmp_path):
    scaled = [ON_VLLM, f"{VLLM}.tensor_parallel_size=1", "policy.generation.temperature=0.7"]
    report = run(tmp_path / "run", BASE, *TINY, *scaled)
    assert (report["verdict"], report["config"]["sampling"]["temperature"]) == ("CERTIFIED", 0.7)
    assert "vllm" in report["sides"]["generation"]["versions"]
    assert f"recipe: {VLLM}.tensor_parallel_size is 1, not 4" in report["scope"]["substitutions"]


@pytest.mark.slow
def test_an_engines_refusal_is_put_in_the_recipes_terms(tmp_path):
    layout = f"{TRAINING}.pipeline_model_parallel_size"
    recipe = child(tmp_path, "policy: {megatron_cfg: {pipeline_model_parallel_size: 2}}")
    done = certify("run", recipe, *TINY, "model.layers=1", "--out", tmp_path / "run")
    assert done.returncode == 2
    assert f"In the recipe, see {layout} ({recipe}, line 2)." in done.stderr
