"""Sampling that nobody asked for, in `check` and in `run`."""

import re

import pytest

from certify.core.errors import UsageError
from tests.certify.frameworks.nemo_rl.samples import (
    BASE,
    ON_VLLM,
    OUR_KERNELS,
    check,
    keys,
    model_folder,
)
from tests.end_to_end.command import certify
from tests.inline import run_inline

VLLM = "generation.engine=vllm"
OVERRIDE = "generation.options.override_generation_config"
PENALTY = {"do_sample": True, "repetition_penalty": 1.1}
# As Qwen3's is, with some keys at the values that do nothing.
HARMLESS = {
    "do_sample": True,
    "eos_token_id": [2, 3],
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.95,
    "repetition_penalty": 1,
    "suppress_tokens": [],
    "min_p": None,
}


def remedy(finding):
    return re.search(r"[sS]et (\S+=\S+)[.,]", finding["fix"])[1]


@pytest.mark.parametrize(
    ("base", "written"),
    [
        (["default", VLLM], {"repetition_penalty": 1.1}),
        (["default", VLLM], {"min_p": 0.05}),
        (["default", VLLM], {"presence_penalty": 1.5}),
        (["default", "generation.engine=harnesses.vllm:VllmHarness"], {"frequency_penalty": 1}),
        (["default"], {"repetition_penalty": 1.1}),
        (["default", "placement=colocated"], {"suppress_tokens": [7]}),
        ([BASE, ON_VLLM, *OUR_KERNELS], {"repetition_penalty": 1.05}),
    ],
)
def test_a_penalty_in_the_checkpoint_fails_and_its_fix_works(tmp_path, capsys, base, written):
    model = model_folder(tmp_path / "model", "tiny-moe", HARMLESS | written)
    code, found = check(capsys, *base, *model)
    [reason] = found["reasons"]
    assert (code, {reason["key"]: reason["value"]}) == (1, written)
    assert reason["place"] == str(tmp_path / "model" / "generation_config.json")
    assert check(capsys, *base, *model, remedy(reason))[0] == 0


def test_an_older_checkpoint_has_its_penalty_in_config_json(tmp_path, capsys):
    model = model_folder(tmp_path, repetition_penalty=1.2)
    assert keys(check(capsys, "default", VLLM, *model)[1], "reasons") == ["repetition_penalty"]


@pytest.mark.parametrize(
    ("engine", "written"), [("megatron", PENALTY), ("vllm", {"no_repeat_ngram_size": 3})]
)
def test_what_an_engine_does_not_read_is_no_obstacle(tmp_path, capsys, engine, written):
    model = model_folder(tmp_path, generation_config=written)
    assert check(capsys, "default", f"generation.engine={engine}", *model)[0] == 0


def test_defaults_that_each_request_replaces_are_cautions(tmp_path, capsys):
    model = model_folder(tmp_path, generation_config=HARMLESS)
    code, found = check(capsys, "default", VLLM, *model, "sampling.top_k=20")
    assert (code, sorted(keys(found, "cautions"))) == (0, ["temperature", "top_p"])


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("override_generation_config={repetition_penalty: 1.1}", "repetition_penalty=1.1"),
        ("override_generation_config={temperature: 0.5}", "temperature=0.5"),
        ("override_generation_config={logit_bias: {7: 1}}", "logit_bias would be ignored"),
        ("override_generation_config=5", "Use a map"),
        ("generation_config=FOLDER", "repetition_penalty=1.1"),
        ("generation_config=absent", "is no folder"),
        ("logits_processors=[mine:Processor]", "no trainer follows it"),
        ("masked_token_ids=[7]", "no trainer follows it"),
        ("watermark_config={key: 1}", "no trainer follows it"),
    ],
)
def test_an_option_that_alters_logits_fails(tmp_path, capsys, option, named):
    model_folder(tmp_path, generation_config=PENALTY)
    option = f"generation.options.{option.replace('FOLDER', str(tmp_path))}"
    code, found = check(capsys, "tiny-dense", VLLM, option)
    [finding] = found["reasons"] + found["unsupported"]
    assert (code, named in finding["problem"]) == (1, True)


def test_a_run_refuses_a_penalty_until_the_job_turns_it_off(tmp_path):
    model = model_folder(tmp_path / "model", generation_config=HARMLESS | PENALTY)
    settings = [*model, "model.layers=1", "accuracy=false", "placement=colocated"]
    with pytest.raises(UsageError, match=r"generation_config\.json has repetition_penalty=1\.1"):
        run_inline(tmp_path / "run", *settings)
    report = run_inline(tmp_path / "run", *settings, f"{OVERRIDE}.repetition_penalty=1.0")
    assert report.verdict == "CERTIFIED"
    assert any("temperature=0.6" in note for note in report.scope.substitutions)


@pytest.mark.slow
def test_a_vllm_run_refuses_an_override_that_would_not_run(tmp_path):
    penalty = f"{OVERRIDE}={{repetition_penalty: 1.1}}"
    done = certify("run", "tiny-dense", VLLM, penalty, "--out", tmp_path / "run")
    assert (done.returncode, "repetition_penalty=1.1" in done.stderr) == (2, True)
    assert not (tmp_path / "run").exists()
