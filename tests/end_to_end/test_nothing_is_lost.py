"""A run outlives its terminal and its pipe, and gives its verdict on a full disk."""

import json
import os
import pty
import subprocess
from pathlib import Path

import pytest

from certify.running.launchers import Launchers
from certify.running.process import Command
from certify.running.serve import Server
from certify.running.worker import gather
from harnesses.kernels.cpu import library
from tests.end_to_end.command import COMMAND, certify, environment

RUN = [*COMMAND, "run", "model.name=tiny-dense", "accuracy=false", "sampling.max_new_tokens=8"]


def test_a_run_outlives_its_terminal(tmp_path):
    ours, theirs = pty.openpty()
    # As the session's controlling terminal, it sends SIGHUP when it closes.
    command = ["setsid", "--ctty", "--wait", *RUN, "--out", tmp_path / "run"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=environment(TERM="xterm"), **streams) as process:
        os.close(theirs)
        assert os.read(ours, 1)
        os.close(ours)
    assert process.returncode == 0
    assert certify("verify", tmp_path / "run").returncode == 0


@pytest.mark.slow
def test_a_run_outlives_its_pipe(tmp_path):
    command = [*RUN, "--out", tmp_path / "run"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment(), **streams) as process:
        assert process.stdout.readline().startswith(b"starting")
        process.stdout.close()
    assert process.returncode == 0
    assert certify("verify", tmp_path / "run").returncode == 0


@pytest.mark.slow
def test_a_run_onto_a_full_disk_gives_its_verdict(tmp_path):
    library.build()
    command = ["prlimit", "--fsize=1000", *RUN, "--out", tmp_path / "out/run", "--json"]
    variables = environment(TMPDIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 3 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: The verdict is CERTIFIED, but")
    assert json.loads(done.stdout)["verdict"] == "CERTIFIED"
    assert not os.listdir(tmp_path / "out")


def test_a_worker_outlives_its_log(tmp_path):
    Path(tmp_path, "generation.log").symlink_to("/dev/full")
    worker = Launchers().start(0, Command("generation", environment=environment()), tmp_path)
    worker.send(None, Server.open_helper, "generation", "builtins:print", "chatter " * 100_000)
    assert gather([worker], 60, lambda tokens: None) == [None]
    worker.close()
