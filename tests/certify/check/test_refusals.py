"""`check` refuses what `run` would, from the model's files and the installed versions."""

import pytest
from huggingface_hub import constants

from certify.check import refusals
from tests.certify.frameworks.nemo_rl.samples import (
    BASE,
    ON_VLLM,
    OUR_KERNELS,
    check,
    keys,
    model_folder,
)
from tests.certify.samples import certify

HUB_NAME = "acme/sparse-30B-A3B"  # The recipe's.


def problems(found, kind="unsupported"):
    return " ".join(it["problem"] for it in found[kind])


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / f"models--{HUB_NAME.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    return repository / "snapshots" / ("a" * 40)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, version):
        record = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (
            "training.engine=megatron precision.dtype=fp16",
            "precision.dtype=fp16 is not supported by training.engine=megatron. Use bf16.",
        ),
        ("training.engine=vllm", "can only be used for generation"),
        ("training.layout.tp=2", "training.layout.tp=2 is not supported"),
        ("training.python=no-such-python", "not an executable file"),
        ("training.kernels.lineer=a:b", "Did you mean linear"),
        ("router_replay=true", "has no experts"),
        ("model.layers=9", "has 4 layers"),
        ("model.name=./absent", "does not exist"),
        ("sampling.max_new_tokens=9000", "outgrows the model's context"),
    ],
)
def test_a_refusal_is_in_the_words_of_run(capsys, settings, problem):
    code, found = check(capsys, "tiny-dense", *settings.split())
    assert (code, problem in problems(found)) == (1, True)


def test_a_folder_is_read_for_its_family_its_weights_and_its_vocabulary(tmp_path, capsys):
    name, synthetic = model_folder(tmp_path, "tiny-moe")
    recipe = [BASE, *OUR_KERNELS, f"policy.model_name={tmp_path}"]
    assert check(capsys, *recipe, synthetic)[0] == 0
    assert "has neither model.safetensors" in problems(check(capsys, *recipe)[1])
    (tmp_path / "ids.jsonl").write_text("[1, 1000]")
    _, found = check(capsys, "default", name, synthetic, f"prompts={tmp_path / 'ids.jsonl'}")
    assert "token id 1000" in problems(found)

    (tmp_path / "config.json").write_text('{"model_type": "rwkv"}')
    code, found = check(capsys, *recipe, synthetic)
    assert code == 1 and "policy.megatron_cfg.enabled" in keys(found, "unsupported")
    assert "certify has none for model_type 'rwkv'" in problems(found)


def test_the_headline_says_when_the_model_was_not_seen(snapshot, capsys):
    def verdict():
        code, out, _ = certify(capsys, "check", BASE, *OUR_KERNELS)
        return code, out.splitlines()[0], check(capsys, BASE, *OUR_KERNELS)[1]["model_seen"]

    assert verdict() == (0, "NO KNOWN OBSTACLE (MODEL NOT SEEN)", False)
    model_folder(snapshot, "tiny-moe")
    assert verdict() == (0, "NO KNOWN OBSTACLE", True)
    model_folder(snapshot, "tiny-moe", model_type="olmoe")
    assert verdict() == (1, "NEEDS CHANGES", True)


def test_the_cache_is_read_for_its_generation_config(snapshot, capsys):
    recipe = [BASE, ON_VLLM, *OUR_KERNELS, "policy.generation.vllm_cfg.tensor_parallel_size=1"]
    model_folder(snapshot, "tiny-moe")
    code, found = check(capsys, *recipe)
    assert (code, "lacks its generation_config.json" in problems(found, "cautions")) == (0, True)
    model_folder(snapshot, "tiny-moe", {"repetition_penalty": 1.1})
    assert keys(check(capsys, *recipe)[1], "reasons", "cautions") == ["repetition_penalty"]


def test_a_release_is_refused_only_if_it_is_known_to_be_too_old(capsys, install):
    install("vllm", "0.30.0")
    assert check(capsys, "tiny-dense", "generation.engine=vllm")[0] == 0
    install("transformers", "4.57.0")
    code, found = check(capsys, "tiny-dense")
    assert (code, "4.57.0" in problems(found)) == (1, True)


def test_another_interpreter_or_a_gate_without_torch_gets_a_caution(capsys, install, monkeypatch):
    install("transformers", "4.57.0")
    config, pythons = ["tiny-dense"], ["generation.python", "training.python"]
    code, found = check(capsys, *config, *(f"{key}=/bin/false" for key in pythons))
    assert (code, keys(found, "cautions")) == (0, pythons[:1])
    monkeypatch.setattr(refusals, "find_spec", lambda name: None)
    code, found = check(capsys, *config)
    assert (code, "Transformers is 4.57.0" in problems(found, "cautions")) == (0, True)


@pytest.mark.parametrize("value", ["text", [1], {"a": 1}, 0, None])
@pytest.mark.parametrize("preset", ["tiny-moe", "tiny-hybrid"])
def test_a_damaged_config_json_never_crashes(tmp_path, capsys, preset, value):
    engines = ["generation.engine=vllm", "training.engine=megatron"]
    for key in "num_attention_heads", "num_experts", "rope_scaling", "layer_types", "n_groups":
        model = model_folder(tmp_path, preset, **{key: value})
        assert check(capsys, "default", *engines, *model)[0] in (0, 1)
