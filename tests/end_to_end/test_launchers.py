"""Joining the ranks of torchrun and srun, as two nodes on loopback."""

import json
import socket
import subprocess
import sys

import pytest

from tests.end_to_end.command import COMMAND, STOCK, certify, environment

RUN = ["run", "model.name=tiny-dense", "accuracy=false", "sampling.max_new_tokens=4", "timeout=400"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*arguments):
    """Run `certify` as two nodes with one rank each, and return their exit codes."""
    meet = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *meet, "--local-addr=127.0.0.1"]
    nodes = [
        subprocess.Popen(
            [*command, f"--node-rank={node}", "-m", "certify", *map(str, arguments)],
            env=environment(),
        )
        for node in range(2)
    ]
    return [node.wait() for node in nodes]


def test_two_torchrun_nodes_write_one_report(tmp_path):
    assert torchrun(*RUN, "steps=1", "--out", tmp_path / "out/run") == [0, 0]
    (folder,) = (tmp_path / "out").iterdir()
    report = json.loads((folder / "report.json").read_text())
    assert report["verdict"] == "CERTIFIED" and report["refits"][1]["moved"]
    assert report["sides"]["generation"]["ranks"][0].startswith(socket.gethostname())
    assert (folder / "logs/generation.log").exists()


@pytest.mark.slow
def test_every_srun_task_exits_with_the_verdict(tmp_path):
    meet = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SLURM_STEP_NUM_TASKS": "2"}
    tasks = [
        subprocess.Popen(
            [*COMMAND, *RUN, *STOCK, "--out", tmp_path / "run"],
            env=environment(**meet, SLURM_PROCID=rank, SLURM_LOCALID="0"),
        )
        for rank in "01"
    ]
    assert [task.wait() for task in tasks] == [1, 1]


def test_srun_without_a_meeting_place_is_refused(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    done = certify(*RUN, SLURM_PROCID="1", SLURM_LOCALID="1", SLURM_STEP_NUM_TASKS="2")
    assert done.returncode == 2 and "Set MASTER_ADDR" in done.stderr


def test_a_meeting_place_that_other_nodes_cannot_reach_exits_2():
    task = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    done = certify(*RUN, **task, SLURM_NNODES="2", MASTER_ADDR="localhost", MASTER_PORT=free_port())
    assert done.returncode == 2 and "/etc/hosts" in done.stderr
