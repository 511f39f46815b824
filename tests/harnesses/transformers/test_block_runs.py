"""Runs of the families in test_blocks.py, with Transformers on both sides."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import checkpoints
from tests.faults.running import only
from tests.harnesses.transformers.test_blocks import MODELS, build
from tests.inline import on_both_sides, run_inline

pytestmark = pytest.mark.slow
STEP = "steps=1", "placement=colocated", "grpo={learning_rate: 1.0e-3, group_size: 2}"
# Each preset, and the operators that the accuracy check must hold to the reference in it.
PRESETS = {
    "tiny-latent-experts": {"experts", "combine", "mamba_scan"},
    "tiny-gemma": {"geglu", "embedding"},
    "tiny-gpt-oss": {"route", "experts"},
    "tiny-mla": {"route", "experts"},
    "tiny-deltanet": {"delta_rule", "gated_rms_norm", "experts"},
    "tiny-deltanet-dense": {"delta_rule", "gated_rms_norm", "swiglu"},
}


def each_block_once(preset):
    return f"model.layers={3 if preset == 'tiny-latent-experts' else 2}"


def assert_right(folder):
    with only("generation-vs-scoring"):
        report = run_inline(folder.with_name("run"), "precision.dtype=fp32", model=folder)
    assert report.verdict == "CERTIFIED", report.reasons
    assert 0 < report.accuracy[0].error < 3e-5 and report.operator_accuracy
    return report


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_stays_certified_through_a_step(tmp_path, preset):
    report = run_inline(tmp_path / "run", *STEP, model=preset)
    assert report.verdict == "CERTIFIED", report.reasons
    assert report.refits[-1].moved > report.refits[-1].tensors / 2
    checked = {it.operator for it in report.operator_accuracy}
    assert checked >= PRESETS[preset] | {"attention", "linear", "rms_norm"}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_certifies_under_standard(tmp_path, preset):
    settings = "suite=standard", "accuracy=false", each_block_once(preset)
    report = run_inline(tmp_path / "run", *settings, model=preset)
    assert report.verdict == "CERTIFIED", report.reasons


@pytest.mark.parametrize("preset", PRESETS)
def test_stock_fails_by_rounding_alone(tmp_path, preset):
    settings = *on_both_sides("stack=stock"), "precision.dtype=fp32", "explain=true"
    with only("generation-vs-scoring"):
        report = run_inline(tmp_path / "run", *settings, model=preset)
    assert report.verdict == "FAILED" and report.metrics.max_abs_diff < 1e-3
    assert report.divergence.layer == 0
    assert all(it.error <= it.limit for it in (*report.accuracy, *report.operator_accuracy))


def test_latent_experts_certify_in_mxfp8(tmp_path):
    settings = "precision.recipe=routed-experts-mxfp8", "model.layers=3"
    with only("generation-vs-scoring"):
        report = run_inline(tmp_path / "run", *settings, model="tiny-latent-experts")
    assert report.verdict == "CERTIFIED", report.reasons
    assert any("MXFP8 matmuls are emulated" in it for it in report.scope.substitutions)


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_certifies_and_is_right(tmp_path, name):
    build(name).save_pretrained(tmp_path / "model", max_shard_size="400KB")
    assert_right(tmp_path / "model")


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5_moe"])
def test_a_multimodal_checkpoint_certifies_as_its_text_model(tmp_path, kind):
    checkpoints.save(kind, tmp_path / "model")
    report = assert_right(tmp_path / "model")
    assert any("runs as its text model" in it for it in report.scope.substitutions)


def save_in_mxfp4(folder):
    checkpoints.save("gpt_oss", folder)
    stored = load_file(folder / "model.safetensors")
    for name in [it for it in stored if it.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))


def test_mxfp4_files_certify_as_their_bf16_values(tmp_path):
    save_in_mxfp4(tmp_path / "model")
    report = assert_right(tmp_path / "model")
    assert any("MXFP4 weights load as BF16" in it for it in report.scope.substitutions)
