import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from certify.inputs.model import resolve_model, tokenizer_digest, weights_digest
from certify.inputs.prompts import load_prompts
from certify.loading import load_config
from certify.report import SIGNATURE_FILE
from certify.report.precision import PrecisionAudit
from certify.report.provenance import input_digests
from certify.report.schema import Provenance, Scope, Source
from certify.signing.keys import KEY_VARIABLE, create_key, own_key_path
from tests.certify.samples import COMMIT, certify, edit_json, public_ssh, sample_config, write_run

FORMATS = "text", "markdown", "html", "junit", "csv"
TOLERATE = ("--require", "verdict=WITHIN_TOLERANCE")


@pytest.fixture
def problems(tmp_path, capsys):
    """What `verify`, given some options, holds against a run that has some fields."""

    def verify(*options, **fields):
        folder = write_run(tmp_path / f"run-{len(list(tmp_path.iterdir()))}", **fields)
        code, out, _ = certify(capsys, "verify", folder, "--json", *options)
        result = json.loads(out)
        assert (code, result["verified"]) == ((1, False) if result["problems"] else (0, True))
        return "\n".join(result["problems"])

    return verify


def test_only_the_users_own_key_is_trusted_by_default(tmp_path, capsys, monkeypatch):
    theirs = write_run(tmp_path / "theirs", key=create_key(tmp_path / "ci"))
    with monkeypatch.context() as patch:
        patch.setenv(KEY_VARIABLE, str(tmp_path / "ci"))
        assert certify(capsys, "verify", theirs)[0] == 1
    assert not own_key_path().parent.exists()

    own = write_run(tmp_path / "own")
    code, out, _ = certify(capsys, "verify", own)
    assert code == 0 and "self-signed" in out
    code, out, _ = certify(capsys, "verify", theirs, "--trust", tmp_path / "ci.pub")
    assert code == 0 and "self-signed" not in out
    assert certify(capsys, "verify", own, "--trust", tmp_path / "ci.pub")[0] == 1


def test_a_key_listed_both_ways_is_retired(tmp_path, problems):
    key = create_key(tmp_path / "ci")
    (tmp_path / "trust").write_text(f"{public_ssh(key)}\nretired {public_ssh(key)}\n")
    assert "is retired" in problems("--trust", tmp_path / "trust", key=key)


@pytest.mark.parametrize(
    ("fields", "verdict"), [({"ulps": 1}, "FAILED"), ({"control": None}, "INCONCLUSIVE")]
)
def test_signed_is_not_passed_whatever_is_required(problems, fields, verdict):
    for options in (), TOLERATE, ("--require", f"verdict={verdict}"):
        assert f"the verdict is {verdict}" in problems(*options, **fields)


def test_a_tolerance_passes_only_when_asked_for(problems):
    tolerant = {"ulps": 1, "config": sample_config(tolerance={"gen_kl_error": 0.002})}
    assert "not bitwise" in problems(**tolerant)
    assert not problems(*TOLERATE, **tolerant)
    assert not problems(*TOLERATE)


def test_a_dump_passes_only_when_asked_for(problems):
    dump = {"kind": "dump", "config": {}, "sides": {}, "control": None, "accuracy": []}
    assert 'kind is "dump"' in problems(**dump)
    assert not problems("--require", "kind=dump", **dump)
    assert 'kind is "run"' in problems("--require", "kind=dump")
    assert "no run's config" in problems("--require", "kind=dump", "--config", "default", **dump)


def test_the_commit_must_be_known_clean_and_the_same(problems):
    assert not problems("--commit", COMMIT.upper())
    assert f"made at commit {COMMIT}" in problems("--commit", "f" * 40)
    dirty = Provenance(source=Source(commit=COMMIT, dirty=True))
    assert not problems(provenance=dirty)
    assert "dirty" in problems("--commit", COMMIT, provenance=dirty)
    assert "unknown" in problems("--commit", COMMIT, provenance=Provenance(source=None))


@pytest.mark.parametrize(
    ("requirement", "problem"),
    [
        ("device=cpu", ""),
        ("device=cuda", 'scope.device is "cpu", not "cuda"'),
        ("tokens.compared=48", ""),
        ("config.sampling.temperature=1", ""),
        ("scenarios.0.name=batched", ""),
        ("not_covered={}", ""),
        ("provenance.source.dirty=false", ""),
        ("config.steps=false", "config.steps is 0, not false"),
        ("config.sutie=null", "config.sutie is absent, not null"),
    ],
)
def test_require_looks_in_the_scope_and_the_report(problems, requirement, problem):
    assert problems("--require", requirement, "--require", "kind=run") == problem


@pytest.mark.parametrize(
    ("asked", "ran", "problem"),
    [
        ({}, {"timeout": 5.0, "device": "cpu", "training": {"python": "/other"}}, ""),
        ({"device": "cpu"}, {}, ""),
        ({"device": "cuda"}, {}, "device was cpu"),
        ({"model": {"name": "qwen3-8b"}}, {}, 'model.name was "tiny-dense"'),
        ({"suite": "full"}, {}, 'suite was "quick"'),
        ({"training": {"layout": {"tp": 2}}}, {}, "training.layout.tp was 1"),
        ({}, {"accuracy": False}, "accuracy was false"),
        ({}, {"tolerance": {"gen_kl_error": 1.0}}, "tolerance was"),
        ({}, {"training": {"options": {"timeout": 1}}}, "training.options.timeout was 1"),
    ],
)
def test_a_weaker_run_than_the_config_is_refused(tmp_path, problems, asked, ran, problem):
    path = tmp_path / "asked.yaml"
    path.write_text(json.dumps({"model": {"name": "tiny-dense"}} | asked))
    found = problems("--config", path, config=sample_config(**ran))
    assert problem in found if problem else not found


def test_overrides_apply_to_the_config(problems):
    options = "--config", "tiny-dense", "--set", "suite=full"
    assert 'suite was "quick"' in problems(*options)
    assert not problems(*options, config=sample_config(suite="full"))


def ran_with(*overrides, **digests):
    """The fields that a run with these overrides would record, as its files are now."""
    config = load_config("tiny-dense", overrides)
    digests |= input_digests(config, load_prompts(config.prompts))
    provenance = Provenance(source=None, digests=digests)
    audit = PrecisionAudit(modules=[])
    return {"config": config.model_dump(mode="json"), "provenance": provenance, "precision": audit}


@pytest.mark.parametrize("key", ["prompts", "precision.recipe"])
def test_a_file_is_compared_by_its_contents(tmp_path, problems, key):
    path, copy = tmp_path / "ran.txt", tmp_path / "copy.txt"
    path.write_text("one: 1\ntwo: 2\n")
    copy.write_bytes("one: 1\r\ntwo: 2\r\n".encode("utf-16"))
    ran = ran_with(f"{key}={path}")
    asked = "--config", "tiny-dense", "--set"
    assert not problems(*asked, f"{key}={copy}", **ran)
    assert f"records no {key} file" in problems(*asked, f"{key}={path}", **ran_with())
    assert f"the run's {key} was" in problems("--config", "tiny-dense", **ran)
    path.write_text("one: 1\ntwo: 2\nthree: 3\n")
    assert f"contents of the run's {key}" in problems(*asked, f"{key}={path}", **ran)


def test_a_local_model_is_compared_by_its_weights(tmp_path, problems):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    save_file({"weight": np.zeros(2)}, folder / "model.safetensors")
    name = f"model.name={folder}"
    model = resolve_model(load_config(None, [name]).model)
    ran = ran_with(name, weights=weights_digest(model), tokenizer=tokenizer_digest(model))
    assert not problems("--config", "tiny-dense", "--set", name, **ran)
    save_file({"weight": np.ones(2)}, folder / "model.safetensors")
    assert "the run's weights" in problems("--config", "tiny-dense", "--set", name, **ran)


def test_a_dirty_editable_engine_is_refused_unless_accepted(problems):
    clean, dirty = (Source(commit=COMMIT, dirty=flag) for flag in (False, True))
    provenance = Provenance(source=clean, editable_installs={"vllm": dirty, "trl": clean})
    found = problems("--commit", COMMIT, provenance=provenance)
    assert found.startswith("vllm was installed as editable") and "trl" not in found
    assert not problems("--commit", COMMIT, *found.split()[-2:], provenance=provenance)


def test_a_pass_says_what_it_left_open(tmp_path, capsys):
    installs = {"engine": None, "logprob-certify": Source(commit=COMMIT, dirty=True)}
    provenance = Provenance(source=Source(commit=COMMIT, dirty=False), editable_installs=installs)
    config = load_config("default").model_dump(mode="json")
    folder = write_run(tmp_path / "run", config=config, provenance=provenance)
    code, out, _ = certify(capsys, "verify", folder, "--commit", COMMIT, "--config", "default")
    assert (code, out.count("caveat:")) == (0, 3) and "compared by name" in out


def test_keys_that_an_older_report_lacks_had_their_defaults(tmp_path, problems):
    older = sample_config()
    del older["steps"], older["sampling"]["top_k"]
    path = tmp_path / "asked.yaml"
    path.write_text("model: {name: tiny-dense}")
    assert not problems("--config", path, config=older)
    assert "novelty was 1" in problems("--config", path, config=older | {"novelty": 1})
    path.write_text("model: {name: tiny-dense}\nsteps: 2")
    assert "steps was 0" in problems("--config", path, config=older)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--commit", "", "not a full commit hash"),
        ("--commit", COMMIT[:7], "not a full commit hash"),
        ("--config", "", "is empty"),
        ("--set", "suite=full", "Name that with --config"),
        ("--trust", "no-such-file", "cannot read the trust file"),
        ("--require", "device", "not KEY=VALUE"),
        ("--require", "devise=cuda", "has no devise"),
        ("--require", "suite=full", "Use config.suite"),
    ],
)
def test_a_bad_option_is_never_skipped(tmp_path, capsys, option, value, message):
    code, _, err = certify(capsys, "verify", write_run(tmp_path / "run"), option, value)
    assert code == 2 and message in err


@pytest.mark.parametrize("text", ["", "\ufeff \r\n", "# suite: full", "---\n", "{}", "model:"])
def test_a_config_with_no_setting_does_not_ask_for_the_defaults(tmp_path, capsys, text):
    (tmp_path / "empty.yaml").write_text(text)
    options = "--config", tmp_path / "empty.yaml", "--set", "model.name=tiny-dense"
    code, _, err = certify(capsys, "verify", write_run(tmp_path / "run"), *options)
    assert code == 2 and "holds no setting" in err


@pytest.mark.parametrize(
    ("command", "option", "value"),
    [
        ("verify", "--config", "tiny-dense"),
        ("verify", "--commit", COMMIT),
        ("verify", "--trust", "key.pub"),
        ("compare", "--trust", "key.pub"),
        ("compare", "--base-commit", COMMIT),
        ("sign", "--key", "key"),
    ],
)
def test_the_last_of_two_values_does_not_win(tmp_path, capsys, monkeypatch, command, option, value):
    monkeypatch.chdir(tmp_path)
    key = create_key(tmp_path / "key") if option == "--trust" or command == "sign" else None
    folders = [write_run(tmp_path / "run", key=key)] * (1 + (command == "compare"))
    assert certify(capsys, command, *folders, option, value)[0] == 0
    code, _, err = certify(capsys, command, *folders, option, "other", option, value)
    assert code == 2 and f"{option} is given 2 times" in err


@pytest.mark.parametrize("output", ["--json", *(f"--format={it}" for it in FORMATS)])
def test_every_format_says_what_was_certified_and_what_was_not(tmp_path, capsys, output):
    scope = Scope(
        device="cuda",
        substitutions=["fewer layers"],
        unlike_a_job=["no scheduler"],
        not_covered={"preemption": "no cache"},
    )
    folder = write_run(tmp_path / "run", scope=scope, config=sample_config(suite="full"))
    code, out, _ = certify(capsys, "verify", folder, output)
    said = "dense", "full", "cuda", "fewer layers", "no scheduler", "preemption", "no cache"
    assert code == 0 and [words for words in said if words not in out] == []


def test_control_characters_in_a_bundle_do_not_reach_the_terminal(tmp_path, capsys):
    folder = write_run(tmp_path / "run")
    edit_json(folder / SIGNATURE_FILE, "\x1bc\nVERIFIED", 1)
    code, out, _ = certify(capsys, "verify", folder)
    assert code == 1 and r"\x1bc\nVERIFIED" in out
