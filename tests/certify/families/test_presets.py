import json
import os
from pathlib import Path

import pytest

from certify.core.schema import ModelChoice
from certify.families import presets
from certify.inputs.model import known_model
from certify.protocol import Model
from harnesses.limits.models import check_invariant


@pytest.mark.parametrize("name", ["tiny-dense", "tiny-moe", "tiny-hybrid"])
def test_no_weight_of_a_tiny_preset_is_square(name):
    config = presets()[name]
    widths = [
        config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
    ]
    widths += [value for key, value in config.items() if key.endswith("intermediate_size")]
    assert config["hidden_size"] not in widths


@pytest.mark.skipif("CERTIFY_TEST_INPUTS" not in os.environ, reason="needs CERTIFY_TEST_INPUTS")
@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("qwen3-8b", "Qwen--Qwen3-8B"),
        ("qwen3-30b-a3b", "Qwen--Qwen3-30B-A3B"),
        ("nemotron-3-nano", "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ],
)
def test_full_presets_agree_with_the_published_configs(name, folder):
    path = Path(os.environ["CERTIFY_TEST_INPUTS"], "models", folder, "config.json")
    published = json.loads(path.read_text())
    assert presets()[name] == {key: published[key] for key in presets()[name]}


@pytest.mark.skipif("CERTIFY_TEST_INPUTS" not in os.environ, reason="needs CERTIFY_TEST_INPUTS")
@pytest.mark.parametrize(
    ("folder", "experts"),
    [("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 128), ("Nemotron-H-56B-Base-8K", 0)],
)
def test_the_published_hybrids_are_covered(folder, experts):
    path = Path(os.environ["CERTIFY_TEST_INPUTS"], "models", f"nvidia--{folder}", "config.json")
    spec = Model(folder, json.loads(path.read_text()), None, 0).spec
    check_invariant(spec)
    assert spec.experts == experts


@pytest.mark.skipif("CERTIFY_TEST_INPUTS" not in os.environ, reason="needs CERTIFY_TEST_INPUTS")
@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("qwen3.5-35b-a3b", "Qwen--Qwen3.5-35B-A3B"),
        ("deepseek-v3", "deepseek-ai--DeepSeek-V3"),
        ("gpt-oss-20b", "openai--gpt-oss-20b"),
    ],
)
def test_full_presets_are_the_published_models(name, folder):
    path = Path(os.environ["CERTIFY_TEST_INPUTS"], "models", folder)
    published = known_model(ModelChoice(name=str(path))).spec
    assert known_model(ModelChoice(name=name)).spec == published and not published.undescribed
