import json
import signal
import subprocess

import pytest

from tests.certify.samples import certify as certify_inline
from tests.end_to_end.command import COMMAND, certify, environment
from tests.inline import inline_workers

SMALL = "tiny-dense", "model.layers=1", "sampling.max_new_tokens=2", "accuracy=false"


def test_real_runs_certify_fail_and_are_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    axes = "generation.stack=invariant,stock", "training.layout.tp=1,2"
    with inline_workers():
        code, out, err = certify_inline(capsys, "sweep", *SMALL, *axes, "explain=false", "--json")
    cells = json.loads(out)["cells"]
    assert [it["verdict"] for it in cells] == ["CERTIFIED", None, "FAILED", None], err
    assert code == 1 and "training.layout.tp=2 is not supported" in cells[1]["reasons"][0]
    assert certify_inline(capsys, "verify", cells[0]["folder"])[0] == 0


@pytest.mark.slow
def test_three_layouts_and_two_dtypes_make_one_table_after_an_interruption(tmp_path):
    arguments = ["sweep", "tiny-dense", "training.engine=megatron", "accuracy=false", "--json"]
    arguments += ["training.layout={tp: 1},{tp: 2},{pp: 2}", "precision.dtype=bf16,fp16"]
    arguments += ["sampling.max_new_tokens=2", "--out", "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*COMMAND, *arguments], cwd=tmp_path, env=environment(), **pipes
    ) as first:
        for wanted in "[2/6]", "starting the engines":
            next(line for line in first.stderr if line.startswith(wanted))
        first.send_signal(signal.SIGTERM)
        cells = json.loads(first.communicate()[0])["cells"]
    assert first.returncode == 3
    assert [it["verdict"] for it in cells] == ["CERTIFIED", "INCONCLUSIVE", *[None] * 4]

    done = certify(*arguments, cwd=tmp_path)
    cells = json.loads(done.stdout)["cells"]
    assert [it["verdict"] for it in cells] == ["CERTIFIED", None] * 3, done.stderr
    assert [it["reused"] for it in cells] == [True] + [False] * 5
    assert [it["bits"] for it in cells[::2]] == ["A", "B", "A"]
    assert done.returncode == 2 and done.stderr.count("REFUSED  ") == 3
