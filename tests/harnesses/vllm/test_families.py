"""Mistral, Mixtral and GLM-4.5, from vLLM to each trainer."""

import json

import pytest

from certify.families import presets
from tests.faults.running import only
from tests.harnesses.transformers.test_transformers import build
from tests.harnesses.vllm.forked import run_forked

pytestmark = pytest.mark.slow


def certified(folder, *overrides, **options):
    report = run_forked(folder / "run", "accuracy=true", *overrides, **options)
    assert report.verdict == "CERTIFIED", (report.reasons, report.error)
    assert 0 < report.accuracy[0].error <= report.accuracy[0].limit
    return report


@pytest.mark.parametrize(
    ("model", "trainer"),
    [("tiny-mistral", "megatron"), ("tiny-mixtral", "fsdp"), ("tiny-glm", "megatron")],
)
def test_the_standard_suite_certifies_through_a_step(tmp_path, model, trainer):
    settings = "suite=standard", "model.layers=2", "steps=1"
    report = certified(tmp_path, *settings, model=model, trainer=trainer)
    assert report.refits[-1].moved > report.refits[-1].tensors / 2
    assert ("window-of-100" in {it.name for it in report.scenarios}) == (model == "tiny-mistral")


@pytest.mark.parametrize("kind", ["mistral", "mixtral", "glm4_moe"])
def test_a_saved_checkpoint_loads(tmp_path, kind):
    build(kind, head_dim=32).save_pretrained(tmp_path / "model")
    with only("generation-vs-scoring"):
        certified(tmp_path, model=tmp_path / "model", trainer="fsdp")


@pytest.mark.parametrize(
    ("kind", "trainer", "layout"), [("Qwen2", "megatron", "{pp: 2}"), ("Qwen3", "fsdp", "{cp: 2}")]
)
def test_only_the_later_layers_have_a_window(tmp_path, kind, trainer, layout):
    family = {"architectures": [f"{kind}ForCausalLM"], "model_type": kind.lower()}
    window = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(presets()["tiny-dense"] | family | window))
    settings = "suite=standard", "model.layers=2", "model.weights=synthetic"
    with only("window-of-40", "short-chunks"):
        certified(tmp_path, *settings, f"training.layout={layout}", model=tmp_path, trainer=trainer)
