"""Megatron-Core 0.21.0's two defects under its own invariant mode, found with no hint."""

import json
from importlib.util import find_spec

import pytest

from certify.families import presets
from tests.end_to_end.command import run
from tests.inline import on_both_sides

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("transformer_engine"), reason="no Transformer Engine"),
]


def divergence(folder, *arguments):
    report = run(folder, *arguments, "accuracy=false", exits=1)
    print(json.dumps([report["divergence"], report["timings"]], indent=1))
    assert report["error"] is None and report["tokens"]["mismatched"] > 0
    assert "explain" not in report["scope"]["not_covered"], report["scope"]["not_covered"]
    return report["divergence"]


@pytest.fixture
def native_dense(tmp_path, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    # A dense model as wide as Qwen3-30B-A3B. cuBLAS splits K=4096 there, and not K=2048.
    widths = {"hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 4}
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(presets()["qwen3-8b"] | widths))
    return [
        *(f"model.name={model}", "model.weights=synthetic", "model.layers=4"),
        *on_both_sides("engine=megatron"),
        *on_both_sides("stack=native"),
        *on_both_sides("kernels.attention=harnesses.kernels:attention"),
        *("placement=colocated", "generation.options.cuda_graph_impl=none"),
        "generation.options.materialize_only_last_token_logits=false",
    ]


def test_with_the_workspace_setting_the_dense_model_certifies(tmp_path, native_dense):
    setting = on_both_sides('options.env={CUBLAS_WORKSPACE_CONFIG: ":0:0"}')
    report = run(tmp_path / "run", *native_dense, *setting)
    assert report["verdict"] == "CERTIFIED" and report["tokens"]["compared"] > 0


def test_without_the_workspace_setting_linear_proj_varies_at_few_rows(tmp_path, native_dense):
    found = divergence(tmp_path / "run", *native_dense)
    assert (found["layer"], found["operator"]) == (0, "row_parallel_linear")
    assert found["modules"]["generation"] == "decoder.layers.0.self_attention.linear_proj"
    assert found["inconsistent"] == ["generation"] and "rows or fewer" in found["trigger"]


def test_the_swiglu_experts_round_otherwise_in_training(tmp_path):
    found = divergence(tmp_path / "run", "megatron-native", "model.name=qwen3-30b-a3b")
    assert (found["layer"], found["operator"], found["inconsistent"]) == (0, "experts", [])
    assert found["modules"]["training"] == "decoder.layers.0.mlp"
