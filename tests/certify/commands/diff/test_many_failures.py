"""A report stays readable however many sequences fail."""

import json

import pytest

from certify.report import REPORT_FILE
from tests.certify.dumps.writers import diff, line, spoilt, write_step
from tests.certify.samples import certify, edit_json


@pytest.mark.parametrize(("written_with", "listed"), [(4, 2), (1000, 5)])
def test_capped_and_complete_lists_both_sign(tmp_path, capsys, monkeypatch, written_with, listed):
    monkeypatch.setattr("certify.comparison.build.MAX_LISTED", written_with)
    monkeypatch.setattr("certify.signing.audit.MAX_LISTED", 4)
    files = [write_step(tmp_path, step, *[spoilt(training=-7)] * 5) for step in (1, 2)]
    out = tmp_path / "report"
    assert diff(capsys, *files, "--out", out)[0] == 1
    scenarios = json.loads((out / REPORT_FILE).read_text())["scenarios"]
    assert [len(it["first_bad_tokens"]) for it in scenarios] == [listed, listed]
    edit_json(out / REPORT_FILE, "scenarios.0.first_bad_tokens", [])
    certify(capsys, "keygen", tmp_path / "key")
    assert "first bad tokens" in certify(capsys, "sign", out, "--key", tmp_path / "key")[2]


@pytest.mark.slow
def test_400_000_short_failing_samples_get_a_report(tmp_path, capsys):
    (path := tmp_path / "dump.jsonl").write_text(line(spoilt(response=2, training=-7)) * 400_000)
    assert diff(capsys, path, "--out", tmp_path / "report")[0] == 1
    out = certify(capsys, "verify", tmp_path / "report", "--require", "kind=dump", "--json")[1]
    assert json.loads(out)["tokens"]["mismatched"] == 400_000
