"""The delta rule, latent attention, sinks, Gemma's norms and latent experts, in the harness."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from certify.core.errors import UsageError
from certify.families import presets
from tests import checkpoints
from tests.faults.running import only
from tests.harnesses.vllm import inside
from tests.harnesses.vllm.forked import apart, run_forked
from tests.harnesses.vllm.test_families import certified
from tests.inline import on_both_sides

pytestmark = pytest.mark.slow
# The fewest layers that hold each of a preset's blocks.
LAYERS = {
    "tiny-deltanet": 2,
    "tiny-deltanet-dense": 2,
    "tiny-gemma": 2,
    "tiny-gpt-oss": 2,
    "tiny-latent-experts": 3,
    "tiny-mla": 2,
}
ONE_SCENARIO = "generation-vs-scoring"


def rewrite(folder, **keys):
    """A key that is set to ... is dropped."""
    config = json.loads((folder / "config.json").read_text()) | keys
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))


@pytest.mark.parametrize("model", LAYERS)
def test_the_standard_suite_certifies_through_a_step(tmp_path, model):
    settings = "suite=standard", f"model.layers={LAYERS[model]}", "steps=1"
    report = certified(tmp_path, *settings, model=model, trainer="transformers")
    assert report.refits[-1].moved > report.refits[-1].tensors / 2
    assert {"preemption", "off-grid-chunks"} <= {it.name for it in report.scenarios}


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("tiny-deltanet", "{tp: 2, ep: 2}"),
        ("tiny-deltanet", "{pp: 2}"),
        ("tiny-gemma", "{tp: 2}"),
        ("tiny-gpt-oss", "{tp: 2, ep: 2}"),
        ("tiny-gpt-oss", "{tp: 2, etp: 2}"),
        ("tiny-latent-experts", "{tp: 2, etp: 2}"),
        ("tiny-mla", "{tp: 2, ep: 2}"),
    ],
)
def test_a_step_is_refitted_into_two_ranks(tmp_path, model, layout):
    layers = 4 if "pp" in layout else LAYERS[model]
    settings = f"generation.layout={layout}", f"model.layers={layers}", "steps=1"
    with only(ONE_SCENARIO):
        report = run_forked(tmp_path / "run", *settings, model=model, trainer="transformers")
    assert report.verdict == "CERTIFIED", (report.reasons, report.error)
    assert report.refits[-1].moved > report.refits[-1].tensors / 2


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5_moe", "deepseek_v3", "gpt_oss"])
def test_a_saved_checkpoint_loads(tmp_path, kind):
    checkpoints.save(kind, tmp_path / "model")
    rewrite(tmp_path / "model", topk_method=..., scoring_func=...)  # Transformers has neither.
    with only(ONE_SCENARIO):
        certified(tmp_path, model=tmp_path / "model", trainer="transformers")


def test_mxfp4_experts_load(tmp_path):
    checkpoints.save("gpt_oss", folder := tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    for name in [it for it in stored if it.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(stored, folder / "model.safetensors")
    rewrite(folder, quantization_config={"quant_method": "mxfp4"})
    with only(ONE_SCENARIO):
        report = certified(tmp_path, model=folder, trainer="transformers")
    assert any("MXFP4" in it for it in report.scope.substitutions)


def test_queries_need_no_latent_of_their_own(tmp_path):
    """As in Moonlight."""
    moonlight = presets()["tiny-mla"] | {"q_lora_rank": None, "rms_norm_eps": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(moonlight))
    settings = "model.weights=synthetic", "model.layers=2", "generation.layout={tp: 2, etp: 2}"
    with only(ONE_SCENARIO):
        certified(tmp_path, *settings, model=tmp_path, trainer="transformers")


@pytest.mark.parametrize("model", ["tiny-gemma", "tiny-gpt-oss", "tiny-mla"])
def test_stock_differs_by_rounding_alone_after_a_refit(tmp_path, model):
    stock = *on_both_sides("stack=stock"), "generation.options.env.VLLM_MLA_DISABLE=1"
    settings = *stock, "precision.dtype=fp32", "model.layers=2", "steps=1", "explain=true"
    with only(ONE_SCENARIO):
        report = run_forked(tmp_path / "run", *settings, model=model, trainer="transformers")
    assert report.verdict == "FAILED" and report.metrics.max_abs_diff < 1e-3
    assert report.refits[-1].moved and report.divergence.layer == 0


def cached_values_of_a_token():
    harness = inside.open_harness(model="tiny-mla")
    harness.load()
    cache = harness.network.model.layers[0].self_attn.mla_attn.attn.kv_cache
    return cache[0].numel() / harness.capabilities.cache_block


def test_the_cache_holds_only_the_latent_and_the_rotated_key():
    assert apart(cached_values_of_a_token) == 64 + 16


@pytest.mark.parametrize("model", [it for it in LAYERS if it != "tiny-deltanet-dense"])
def test_every_layer_is_seen_to_agree_before_a_fault_in_the_head(tmp_path, model):
    fault = "training.engine=tests.faults.engines:Float32Head"
    settings = fault, "explain=true", f"model.layers={LAYERS[model]}"
    with only(ONE_SCENARIO):
        report = run_forked(tmp_path / "run", *settings, model=model, trainer="transformers")
    found = report.divergence
    assert (found.layer, found.operator, found.fused) == (None, "linear", [])
    assert found.spread == [0] * LAYERS[model]


def load(*overrides, **options):
    inside.open_harness(*overrides, **options).load()


@pytest.mark.parametrize(
    ("model", "setting", "changes", "message"),
    [
        ("tiny-mla", "precision.dtype=fp16", {}, "scales the residual stream"),
        ("tiny-mla", "generation.options.env.VLLM_MLA_DISABLE=1", {}, "cover VLLM_MLA_DISABLE"),
        ("tiny-deltanet", "generation.stack=native", {}, "is a hybrid"),
        ("tiny-deltanet", "generation.layout.pp=4", {}, "a pipeline stage without attention"),
        ("tiny-deltanet", "generation.options.enable_prefix_caching=true", {}, "cached prefixes"),
        ("tiny-deltanet", "steps=0", {"layer_scale": True}, "layer_scale in config.json"),
        ("tiny-gpt-oss", "steps=0", {"attention_bias": False}, "other biases than Transformers"),
    ],
)
def test_what_is_not_covered_is_refused(model, setting, changes, message):
    with pytest.raises(UsageError, match=message):
        apart(load, setting, model=model, **changes)
