import math
import subprocess
import sys

import pytest

from certify.core.errors import UsageError
from certify.core.schema import ModelChoice
from certify.inputs.model import resolve_model, tokenizer_digest, weights_digest

SHARD = "model-2.safetensors"
INDEX = "model.safetensors.index.json"


def resolve(name, **choice):
    return resolve_model(ModelChoice(name=str(name), **choice))


@pytest.fixture
def folder(write_checkpoint, tmp_path):
    return write_checkpoint(tmp_path / "model")


def test_a_preset_is_synthetic_and_each_use_gets_its_own_config():
    model = resolve("tiny-moe", seed=7)
    assert (model.folder, model.synthetic_seed) == (None, 7)
    model.config["mlp_only_layers"].append(0)
    assert resolve("tiny-moe").config["mlp_only_layers"] == []


def test_a_relative_folder_becomes_absolute(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model = resolve("model")
    assert (model.folder, model.synthetic_seed) == (folder, None)


def test_synthetic_weights_need_no_shards(folder):
    (folder / SHARD).unlink()
    assert resolve(folder, weights="synthetic").synthetic_seed == 0


def test_layers_cuts_the_lists_that_follow_the_layers(write_checkpoint, folder):
    write_checkpoint(
        folder,
        layer_types=["a", "b", "c", "d"],
        mlp_only_layers=[1, 2],
        hybrid_override_pattern="M*EM",
        time_step_limit=[0, 1, 2, math.inf],
    )
    assert resolve(folder, layers=2).config == {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "layer_types": ["a", "b"],
        "mlp_only_layers": [1],
        "hybrid_override_pattern": "M*",
        "time_step_limit": [0, 1, 2, math.inf],
    }


def test_layers_may_not_exceed_the_model():
    assert resolve("tiny-dense", layers=4) == resolve("tiny-dense")
    with pytest.raises(UsageError, match="tiny-dense has 4 layers"):
        resolve("tiny-dense", layers=5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda _: b'{\n"a": }', "config.json, line 2"),
        ("config.json", lambda _: b"[]", "one JSON object"),
        ("config.json", lambda _: b"{}", "no model_type"),
        ("config.json", lambda _: b'{"quantization_config": {"bits": 4}}', "quantised"),
        (INDEX, None, "model.weights=synthetic"),
        (INDEX, lambda _: b"{}", "no weight_map"),
        (INDEX, lambda _: b'{"weight_map": {"a": "../x"}}', "must lie beside"),
        (SHARD, None, f"lacks 1 of the 2 shards.*{SHARD}"),
        (SHARD, lambda data: data[:-1], f"{SHARD} is truncated: it has"),
        (SHARD, lambda data: data[:20], "header cannot be read"),
        (SHARD, lambda _: b"", "header cannot be read"),
        (SHARD, lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_checkpoint_is_refused(folder, name, change, message):
    path = folder / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(UsageError, match=message):
        resolve(folder)


def test_a_wrong_name_is_explained(folder):
    for name, message in [
        ("tiny_moe", r"Did you mean tiny-moe\?"),
        (folder / "nowhere", "does not exist"),
        (folder / "config.json", "is a file"),
    ]:
        with pytest.raises(UsageError, match=message):
            resolve(name)


def test_the_weights_digest_follows_content_alone(write_checkpoint, folder, tmp_path):
    digest = weights_digest(resolve(folder))
    copy = write_checkpoint(tmp_path / "copy")
    (copy / "unlisted.safetensors").write_text("x")
    assert weights_digest(resolve(copy)) == digest
    assert weights_digest(resolve(copy, layers=2)) != digest
    (copy / SHARD).write_bytes((copy / SHARD).read_bytes()[:-1] + b"\0")
    assert weights_digest(resolve(copy)) != digest


def test_the_synthetic_digest_follows_the_seed_and_the_shape():
    models = [resolve("tiny-moe"), resolve("tiny-moe", seed=1), resolve("tiny-dense")]
    assert len({weights_digest(model) for model in [*models, resolve("tiny-moe")]}) == 3


def test_the_tokenizer_digest_covers_the_template(folder):
    model = resolve(folder)
    before = tokenizer_digest(model)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert tokenizer_digest(model) != before
    (folder / "tokenizer.json").unlink()
    assert tokenizer_digest(model) == tokenizer_digest(resolve("tiny-dense")) != before


def test_reading_inputs_imports_no_engine():
    code = """
import sys
from certify.loading import load_config
from certify.inputs import model, prompts
model.resolve_model(load_config(None, ["model.name=tiny-moe"]).model)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
