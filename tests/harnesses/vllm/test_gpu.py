"""The shipped recipes on one Hopper GPU."""

from importlib import metadata

import pytest

from tests.end_to_end.command import run
from tests.end_to_end.gpu import ON_A_GPU, assert_nccl

pytestmark = ON_A_GPU
# From 8 requests on, vLLM 0.26.0 compiles sampling kernels that these runs never call.
BRIEFLY = "accuracy=false", "generation.options.max_num_seqs=6"


def needs_vllm(version):
    if metadata.version("vllm") != version:
        pytest.skip(f"needs vLLM {version}")


def assert_certified_with_graphs(report):
    assert report["verdict"] == "CERTIFIED" and report["scope"]["device"] == "cuda"
    assert report["sides"]["generation"]["settings"]["cudagraph_mode"] == "FULL_AND_PIECEWISE"
    assert report["scenarios"][0]["observed"]["generation"]["graph_replays"] > 0


def test_graphs_follow_a_refit_of_a_small_mixture(tmp_path):
    needs_vllm("0.35.0")
    small = ["model.name=tiny-moe", "steps=1", "sampling.max_new_tokens=8"]
    report = run(tmp_path / "run", "vllm-grpo", *small)
    assert_certified_with_graphs(report)
    assert report["routing"]["compared"] > 0 == report["routing"]["flipped"]
    assert report["refits"][1]["moved"] > 0


@pytest.mark.parametrize(
    ("model", "generation", "training"),
    [
        pytest.param("qwen3-8b", "{tp: 2}", "{pp: 2}", id="tp2"),
        pytest.param("qwen3-30b-a3b", "{tp: 2, ep: 2}", "{pp: 2}", id="ep2"),
    ],
)
def test_two_ranks_refit_from_another_layout_over_nccl(tmp_path, model, generation, training):
    needs_vllm("0.35.0")
    small = [f"model.name={model}", "model.layers=2", "steps=1", "sampling.max_new_tokens=8"]
    layouts = f"generation.layout={generation}", f"training.layout={training}"
    report = run(tmp_path / "run", "vllm-grpo", *small, *layouts)
    assert_certified_with_graphs(report)
    assert_nccl(report, 2, 2)
    assert report["sides"]["generation"]["settings"]["async_scheduling"]
    assert report["refits"][1]["moved"] > 0


@pytest.mark.parametrize("size", ["8b", "30b-a3b"])
def test_a_full_shape_certifies_under_standard(tmp_path, size):
    needs_vllm("0.35.0")
    report = run(tmp_path / "run", f"vllm-{size}")
    assert_certified_with_graphs(report)
    names = {scenario["name"] for scenario in report["scenarios"]}
    assert names >= {"row-counts", "eager", "warm-cache", "off-grid-chunks", "preemption"}
    assert names >= {"special-tokens", "stopping", "prompt-logprobs", "same-prompts"}
    assert report["sides"]["generation"]["settings"]["enable_sleep_mode"] and report["refits"]


@pytest.mark.parametrize(
    ("config", "operators"),
    [
        ("vllm-qwen3-5", {"delta_rule", "sigmoid_gate", "experts"}),
        ("vllm-gpt-oss", {"attention", "experts"}),
        ("vllm-deepseek-v3", {"attention", "grouped_linear", "experts"}),
    ],
    ids=["qwen3.5-35b-a3b", "gpt-oss-20b", "deepseek-v3"],
)
def test_each_kind_of_block_certifies_at_full_width(tmp_path, config, operators):
    needs_vllm("0.35.0")
    report = run(tmp_path / "run", config)
    assert_certified_with_graphs(report)
    assert all(report["sides"]["generation"]["kernel_calls"][name] for name in operators)
    assert report["routing"]["compared"] > 0 == report["routing"]["flipped"]
    assert {it["name"] for it in report["scenarios"]} >= {"row-counts", "eager", "preemption"}


@pytest.mark.parametrize(
    "model", ["tiny-deltanet", "tiny-gpt-oss", "tiny-mla", "tiny-gemma", "tiny-latent-experts"]
)
def test_graphs_follow_a_refit_of_each_kind_of_block(tmp_path, model):
    needs_vllm("0.35.0")
    small = f"model.name={model}", "steps=1", "sampling.max_new_tokens=8"
    sizes = "generation.options.cudagraph_capture_sizes=[1,8,16,64]"
    report = run(tmp_path / "run", "vllm-grpo", *small, sizes, "training.engine=transformers")
    assert_certified_with_graphs(report)
    assert report["refits"][1]["moved"] > 0


def test_native_0_26_changes_its_fused_norm_at_256_rows(tmp_path):
    needs_vllm("0.26.0")
    report = run(tmp_path / "run", "vllm-native", *BRIEFLY, exits=1)
    assert report["error"] is None and report["tokens"]["generation_drift"] > 0
    divergence = report["divergence"]
    assert (divergence["operator"], divergence["inconsistent"]) == ("rms_norm", ["generation"])
    assert "256" in divergence["trigger"]


def test_native_0_35_agrees_with_itself_but_not_with_the_trainer(tmp_path):
    needs_vllm("0.35.0")
    report = run(tmp_path / "run", "vllm-native", *BRIEFLY, exits=1)
    tokens, divergence = report["tokens"], report["divergence"]
    assert report["error"] is None and not any(it["unmet"] for it in report["scenarios"])
    assert tokens["generation_drift"] == tokens["training_drift"] == 0 < tokens["mismatched"]
    assert (divergence["layer"], divergence["inconsistent"]) == (0, [])
    assert divergence["operator"] != "unknown"
