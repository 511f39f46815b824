"""However a run ends, it leaves one whole signed folder or none, and no process."""

import json
import signal
import subprocess
import time

import psutil
import pytest

from certify.core.errors import Inconclusive
from certify.running.launchers import Launchers
from certify.running.process import Command
from certify.running.serve import Server
from certify.running.worker import gather
from tests.end_to_end.command import COMMAND, certify, environment, run

TINY = ["model.name=tiny-dense", "accuracy=false"]


def mishap(name):
    return f"generation.kernels.rms_norm=tests.end_to_end.mishaps:{name}"


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_gone(pids):
    def alive(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(alive, pids.read_text().split())))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("killed", "killed by SIGKILL"),
        pytest.param("out_of_memory", "allocate memory", marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_dies_is_inconclusive(tmp_path, name, reason):
    certify("keygen", tmp_path / "key")
    variables = {"PIDS": str(tmp_path / "pids"), "CERTIFY_SIGNING_KEY": str(tmp_path / "key")}
    report = run(tmp_path / "run", *TINY, mishap(name), exits=3, **variables)
    assert report["verdict"] == "INCONCLUSIVE"
    assert reason in report["reasons"][0]
    # The log is kept, and shows that the worker never had the signing key.
    assert "last words False" in (tmp_path / "run/logs/generation.log").read_text()
    assert_gone(tmp_path / "pids")
    verified = certify("verify", tmp_path / "run", "--trust", tmp_path / "key.pub")
    assert verified.returncode == 1 and "INCONCLUSIVE" in verified.stdout + verified.stderr


def test_a_worker_that_hangs_times_out_with_its_stack_in_the_log(tmp_path):
    variables = environment(PIDS=str(tmp_path / "pids"))
    worker = Launchers().start(0, Command("generation", environment=variables), tmp_path)
    worker.send(None, Server.open_helper, "generation", "tests.end_to_end.mishaps:hangs")
    wait_until((tmp_path / "pids").exists)
    with pytest.raises(Inconclusive, match=r"no progress for 0\.5 s"):
        gather([worker], 0.5, lambda tokens: None)
    wait_until(lambda: "in hangs" in (tmp_path / "generation.log").read_text())
    worker.close()
    assert_gone(tmp_path / "pids")


def test_a_timeout_is_inconclusive(tmp_path):
    report = run(tmp_path / "run", *TINY, "timeout=0.01", exits=3)
    assert "no progress" in report["reasons"][0]


@pytest.mark.parametrize(
    "stop",
    [
        signal.SIGTERM,
        *(pytest.param(it, marks=pytest.mark.slow) for it in (signal.SIGINT, signal.SIGKILL)),
    ],
)
def test_stopping_the_command_stops_its_workers(tmp_path, stop):
    folder, pids = tmp_path / "run", tmp_path / "pids"
    command = [*COMMAND, "run", *TINY, mishap("hangs"), "--out", folder]
    with subprocess.Popen(command, env=environment(PIDS=str(pids))) as process:
        wait_until(lambda: pids.exists() or process.poll() is not None)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
    pids.write_text(" ".join(str(member.pid) for member in family))
    assert len(family) >= 3
    assert_gone(pids)
    if stop == signal.SIGKILL:
        assert not folder.exists()
    else:
        assert process.returncode == 3
        assert stop.name in json.loads((folder / "report.json").read_text())["reasons"][0]
        assert (folder / "report.sigstore.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sampling.temprature=1"], "temperature"),
        (["missing.yaml"], "missing.yaml"),
        (["model.name=tiny-dens"], "tiny-dense"),
        (["model.name=tiny-dense", "prompts=missing.txt"], "missing.txt"),
        (["--key", "missing.pem"], "missing.pem"),
        (["model.name=tiny-dense", "generation.layout.tp=2"], "generation.layout.tp=2"),
    ],
)
def test_bad_input_gets_one_message_and_no_folder(tmp_path, arguments, message):
    done = certify("run", *arguments, "--out", "out/run", cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.glob("out/*"))
