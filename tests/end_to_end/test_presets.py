"""The tiny presets, offline, through real worker processes."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.end_to_end.command import COMMAND, STOCK, certify, environment, run


@pytest.mark.parametrize("model", [pytest.param("tiny-dense", marks=pytest.mark.slow), "tiny-moe"])
def test_a_preset_certifies_with_the_same_bits_on_one_thread_and_two(tmp_path, model):
    one, two = (
        run(tmp_path / n, f"model.name={model}", OMP_NUM_THREADS=n, HF_HUB_OFFLINE="1")
        for n in "12"
    )
    assert one["verdict"] == two["verdict"] == "CERTIFIED"
    assert one["bits_digest"] == two["bits_digest"]
    assert one["provenance"]["environment"]["OMP_NUM_THREADS"] == "1"
    assert one == json.loads((tmp_path / "1/report.json").read_text())
    assert certify("verify", tmp_path / "1").returncode == 0


def test_stock_fails_and_numpy_recomputes_the_counts(tmp_path):
    report = run(tmp_path / "run", "model.name=tiny-dense", *STOCK, exits=1, HF_TOKEN="hf_secret")
    evidence = load_file(tmp_path / "run/evidence.safetensors")
    sides = (evidence[f"{side}_logprobs"].view(np.int32) for side in ("generation", "training"))
    mismatched = np.not_equal(*sides)[evidence["mask"]]
    assert report["tokens"]["compared"] == len(mismatched)
    assert report["tokens"]["mismatched"] == mismatched.sum() > 0
    assert "hf_secret" not in json.dumps(report)
    assert certify("verify", tmp_path / "run").returncode == 1


@pytest.mark.slow
def test_a_terminal_gets_bars_and_a_report_names_the_commit(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    (tmp_path / ".gitignore").write_text("user-config\n")
    (tmp_path / "mine.py").write_text("from harnesses.kernels import linear\n")
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Start"]:
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    ours, theirs = pty.openpty()
    command = [*COMMAND, "run", "model.name=tiny-dense", "training.kernels.linear=mine:linear"]
    variables, shown = environment(TERM="xterm", PYTHONIOENCODING="utf-8"), b""
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=theirs, stderr=theirs) as it:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    assert it.returncode == 0
    assert all(part in shown.decode() for part in ("━", "generating", "╭", "CERTIFIED"))
    (folder,) = (tmp_path / "reports").iterdir()
    assert certify("verify", folder, "--commit", commit).returncode == 0
