import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from certify.core.errors import Inconclusive, UsageError
from certify.report import REPORT_FILE, SIGNATURE_FILE
from certify.signing.keys import KEY_VARIABLE, create_key
from tests.certify.samples import certify, edit_json, private_text, write_run


def test_version(capsys):
    version = metadata.version("logprob-certify")
    assert certify(capsys, "--version") == (0, f"certify {version}\n", "")


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify"],
        ["show", "no-such-folder"],
        ["show", ".", "--format", "pdf"],
        ["nope"],
        ["compare", "."],
    ],
)
def test_bad_input_gets_one_line_and_one_json_document(capsys, arguments):
    code, out, err = certify(capsys, *arguments, "--json")
    assert code == 2
    assert err == f"error: {json.loads(out)['error']}\n"


@pytest.mark.parametrize(
    ("error", "expected", "traceback"),
    [
        (UsageError("two\nlines"), 2, False),
        (Inconclusive("out of memory"), 3, False),
        (KeyboardInterrupt(), 3, False),
        (KeyError("a bug"), 3, True),
        (EOFError(), 3, True),
    ],
)
def test_an_error_never_reads_as_a_verdict(capsys, monkeypatch, error, expected, traceback):
    def fail(folder):
        raise error

    monkeypatch.setattr("certify.report.read.require_folder", fail)
    code, out, err = certify(capsys, "verify", ".", "--json")
    assert code == expected
    assert json.loads(out).keys() == {"error"}
    assert (err.count("\n") > 1) == traceback


@pytest.mark.parametrize("command", ["show", "verify"])
def test_a_closed_pipe_does_not_read_as_a_verdict(tmp_path, command):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "certify", command, write_run(tmp_path / "run")]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (3, b"")


def test_the_gates_import_nothing_heavy(tmp_path):
    write_run(tmp_path / "run")
    script = (
        "import sys; from certify.cli import execute\n"
        "for line in 'verify run', 'keygen k', 'compare run run', 'show run --format html',\\\n"
        "        'verify run --config tiny-dense', 'sign run --key k', 'show run':\n"
        "    assert execute(line.split()) == 0\n"
        "assert not {'torch', 'pandas', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_new_key_signs_a_failed_run_too(tmp_path, capsys, monkeypatch):
    key, folder = tmp_path / "keys" / "ci.key", write_run(tmp_path / "run", ulps=1)
    made = json.loads(certify(capsys, "keygen", key, "--json")[1])
    assert key.stat().st_mode & 0o777 == 0o600
    assert certify(capsys, "sign", folder)[0] == 2
    monkeypatch.setenv(KEY_VARIABLE, key.read_text())
    code, out, _ = certify(capsys, "sign", folder, "--json")
    assert (code, json.loads(out)["key_id"]) == (0, made["key_id"])
    result = json.loads(certify(capsys, "verify", folder, "--trust", f"{key}.pub", "--json")[1])
    assert (result["key_id"], result["verdict"]) == (made["key_id"], "FAILED")


@pytest.mark.parametrize("existing", ["key", "key.pub"])
def test_keygen_never_overwrites(tmp_path, capsys, existing):
    (tmp_path / existing).write_text("mine")
    assert certify(capsys, "keygen", tmp_path / "key")[0] == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {existing: "mine"}


def test_sign_refuses_a_report_that_disagrees_with_its_evidence(tmp_path, capsys, monkeypatch):
    folder = write_run(tmp_path / "run", ulps=1)
    before = (folder / SIGNATURE_FILE).read_bytes()
    edit_json(folder / REPORT_FILE, "verdict", "CERTIFIED")
    monkeypatch.setenv(KEY_VARIABLE, private_text(create_key(tmp_path / "key")))
    code, _, err = certify(capsys, "sign", folder)
    assert code == 2 and "disagrees with its evidence" in err
    assert (folder / SIGNATURE_FILE).read_bytes() == before


def test_show_prints_any_report_and_says_that_it_is_unchecked(tmp_path, capsys):
    folder = write_run(tmp_path / "run", ulps=1)
    (folder / SIGNATURE_FILE).unlink()
    code, out, _ = certify(capsys, "show", folder, "--format", "text")
    assert code == 0 and out.startswith("FAILED\n") and "has not been checked" in out
    _, out, err = certify(capsys, "show", folder, "--json")
    assert json.loads(out) == json.loads((folder / REPORT_FILE).read_text())
    assert "has not been checked" in err
