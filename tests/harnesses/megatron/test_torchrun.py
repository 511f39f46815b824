"""The real command, with Megatron's ranks on two nodes that meet on loopback."""

import json

import pytest

from tests.end_to_end.command import certify
from tests.end_to_end.test_launchers import RUN, torchrun
from tests.harnesses.megatron.forked import MEGATRON, layouts


@pytest.mark.slow
def test_two_nodes_certify_at_ep2_through_a_step(tmp_path):
    settings = "model.name=tiny-moe", "placement=colocated", "steps=1", *MEGATRON, *layouts(ep=2)
    assert torchrun(*RUN, *settings, "--out", tmp_path / "run") == [0, 0]
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["verdict"] == "CERTIFIED" and report["refits"][1]["moved"]
    assert all(len(side["ranks"]) == 2 for side in report["sides"].values())
    assert (tmp_path / "run/logs/colocated-rank1.log").exists()
    assert certify("verify", tmp_path / "run").returncode == 0
