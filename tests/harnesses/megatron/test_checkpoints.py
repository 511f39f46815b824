"""Hugging Face checkpoints, loaded into shards. The accuracy check shows a misplaced tensor."""

import pytest

from certify.core.errors import UsageError
from tests.harnesses.megatron.forked import assert_certified, layout, layouts, run_forked, run_small
from tests.harnesses.transformers.test_transformers import build

slow = pytest.mark.slow
# What Megatron's layers cannot hold of the tiny Llama.
CHANGES = {"llama": {"mlp_bias": False}}


def saved(folder, kind, **changes):
    build(kind, **changes).save_pretrained(folder / "model", max_shard_size="200KB")
    return folder / "model"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", [*layouts(pp=2), "steps=1", "placement=colocated"]),  # Tied across stages.
        ("qwen2", layout("training", tp=2)),  # With biases.
        ("mistral", ["placement=colocated"]),
        pytest.param("qwen3_moe", layouts(ep=2, etp=2), marks=slow),
        pytest.param("mixtral", ["placement=colocated"], marks=slow),
        pytest.param("glm4_moe", ["placement=colocated"], marks=slow),
    ],
    ids=["llama", "qwen2", "mistral", "qwen3_moe", "mixtral", "glm4_moe"],
)
def test_a_sharded_checkpoint_certifies_and_is_right(tmp_path, kind, settings):
    model = saved(tmp_path, kind, **CHANGES.get(kind, {}))
    report = run_small(tmp_path / "run", "accuracy=true", *settings, model=model)
    assert_certified(report)
    assert 0 < report.accuracy[0].error <= report.accuracy[0].limit


@slow
def test_smollm2_is_as_accurate_as_transformers(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    report = run_forked(tmp_path / "run", "accuracy=true", "placement=colocated", model=model)
    assert_certified(report)
    (accuracy,) = report.accuracy
    assert accuracy.tokens >= 512 and 0 < accuracy.error <= 1.5 * accuracy.stock_error


@pytest.mark.parametrize(("kind", "named"), [("llama", "mlp_bias"), ("granitemoe", "stacked")])
def test_a_model_that_megatron_cannot_hold_is_refused(tmp_path, kind, named):
    with pytest.raises(UsageError, match=f"{named}.*engine=transformers"):
        run_small(tmp_path / "run", model=saved(tmp_path, kind))
