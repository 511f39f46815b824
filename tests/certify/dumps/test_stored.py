import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from certify.dumps.stored import REQUIRED
from certify.report import EVIDENCE_FILE, REPORT_FILE
from tests.certify.dumps.writers import diff, flip
from tests.certify.samples import write_run


@pytest.fixture
def arrays(tmp_path):
    found = load_file(write_run(tmp_path / "run") / EVIDENCE_FILE)
    return {name: array.copy() for name, array in found.items()}


def diff_arrays(capsys, tmp_path, arrays):
    save_file(arrays, tmp_path / "edited.safetensors")
    return diff(capsys, tmp_path / "edited.safetensors")


@pytest.mark.parametrize("ulps", [0, 3])
def test_a_runs_evidence_gives_its_reports_counts_and_metrics(tmp_path, capsys, ulps):
    folder = write_run(tmp_path / "run", ulps=ulps)
    report = json.loads((folder / REPORT_FILE).read_text())
    for out in [], ["--out", tmp_path / "again"]:
        _, result = diff(capsys, folder, *out)
        for name in "verdict", "tokens", "metrics":
            assert result[name] == report[name]


def test_the_five_documented_arrays_are_enough(tmp_path, capsys, arrays):
    flip(arrays["training_logprobs"], np.flatnonzero(arrays["mask"])[-1])
    code, result = diff_arrays(capsys, tmp_path, {name: arrays[name] for name in REQUIRED})
    assert (code, result["tokens"]["mismatched"]) == (1, 1)


def test_a_logits_row_that_differs_fails(tmp_path, capsys, arrays):
    arrays["training_digests"][arrays["mask"].argmax()] += 1
    code, result = diff_arrays(capsys, tmp_path, arrays)
    assert (code, result["tokens"]["mismatched"], result["tokens"]["rows_mismatched"]) == (1, 0, 1)


def test_drift_is_seen_however_small_the_batches(tmp_path, capsys, arrays, monkeypatch):
    monkeypatch.setattr("certify.dumps.stored.BATCH_TOKENS", 1)
    for side in "generation", "training":
        flip(arrays[f"{side}_logprobs"], -1)
    code, result = diff_arrays(capsys, tmp_path, arrays)
    assert (code, result["tokens"]["mismatched"], result["tokens"]["generation_drift"]) == (1, 0, 1)


def test_damaged_evidence_is_refused(tmp_path, capsys, arrays):
    for change, cause in [
        ({"mask": arrays["mask"][1:]}, "mask is BOOL"),
        ({"training_logprobs": arrays["training_logprobs"].astype("f8")}, "is F64"),
        ({"offsets": arrays["offsets"][::-1].copy()}, "offsets must start at 0"),
    ]:
        assert cause in diff_arrays(capsys, tmp_path, arrays | change)[1]["error"]
    path = tmp_path / "run" / EVIDENCE_FILE
    path.write_bytes(path.read_bytes()[:-5])
    assert "cut short" in diff(capsys, path)[1]["error"]
