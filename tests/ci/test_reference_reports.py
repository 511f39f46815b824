"""Every committed report keeps opening and verifying, whichever release wrote it."""

import json

import pytest

from certify.report import REPORT_FILE, SIGNATURE_FILE
from certify.signing.authenticate import authenticate
from certify.signing.trust import trusted_keys
from tests.certify.samples import certify
from tests.end_to_end.command import ROOT

REFERENCE = ROOT / "reports/reference"
FOLDERS = sorted(
    {
        path.parent
        for pattern in (REPORT_FILE, SIGNATURE_FILE, "evidence.*")
        for path in REFERENCE.rglob(pattern)
    }
)
each_folder = pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda folder: str(folder.relative_to(REFERENCE))
)


def holds(whole, part):
    """Whether `whole` has everything in `part`. It may add the defaults of newer fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_there_are_reports_and_no_private_key():
    assert FOLDERS
    files = [path for path in REFERENCE.rglob("*") if path.is_file()]
    assert [path for path in files if b"PRIVATE KEY" in path.read_bytes()] == []


@each_folder
def test_it_is_authentic_and_passes_exactly_if_it_is_certified(folder, capsys):
    """A failure is kept as a reference too. Its key is the key.pub beside its folder."""
    trust = folder.with_name("key.pub")
    report = authenticate(folder, trusted_keys(trust)).report
    kind = f"kind={report.kind}"
    code, out, _ = certify(capsys, "verify", folder, "--trust", trust, "--require", kind)
    assert code == (0 if report.verdict == "CERTIFIED" else 1), out
    _, out, _ = certify(capsys, "compare", folder, folder, "--trust", trust, "--json")
    assert json.loads(out)["comparisons"][0]["changes"] == []


@each_folder
def test_it_opens_whole_in_every_format(folder, capsys):
    written = json.loads((folder / REPORT_FILE).read_text())
    assert holds(json.loads(certify(capsys, "show", folder, "--json")[1]), written)
    for form in "text", "markdown", "html", "junit":
        code, out, _ = certify(capsys, "show", folder, "--format", form)
        assert code == 0 and written["verdict"] in out
    rows = certify(capsys, "show", folder, "--format", "csv")[1].splitlines()
    assert len(rows) == 1 + written["tokens"]["compared"]
