"""`sign` refuses a report that contradicts itself, whichever release wrote it."""

import shutil
from typing import get_args

import pytest

from certify.protocol import Capabilities, Feature, Sampling
from certify.report import REPORT_FILE, SIGNATURE_FILE
from certify.report.read import parse_report
from certify.scenarios.scenario import Workload
from certify.scenarios.suites import SUITES
from certify.signing.consistency import MARKS, require_consistent
from certify.signing.keys import create_key
from tests.certify.samples import certify, edit_json, write_run
from tests.end_to_end.command import ROOT

REFERENCE = ROOT / "reports/reference"


@pytest.fixture
def refusal(tmp_path, capsys):
    create_key(tmp_path / "key")

    def refusal(folder, edits):
        for field, value in edits.items():
            edit_json(folder / REPORT_FILE, field, value)
        signature = (folder / SIGNATURE_FILE).read_bytes()
        code, _, err = certify(capsys, "sign", folder, "--key", tmp_path / "key")
        assert code == 2 and "contradicts itself" in err
        assert (folder / SIGNATURE_FILE).read_bytes() == signature
        return err

    return refusal


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"config.suite": "standard"}, "fresh-process is not listed"),
        ({"scenarios.0.name": "whole-context"}, "has no scenario whole-context"),
        ({"scope.device": "cpu"}, "scope.device is cpu"),
        ({"config.device": "cpu"}, "config.device is cpu"),
        ({"sides.training.ranks": ["cpu (x86_64)"]}, "ran on the CPU"),
        ({"config.training.layout.tp": 8}, "has 8 ranks"),
        ({"config.training.layout": 8}, "is no layout"),
        ({"config.model.weights": "checkpoint"}, "synthetic weights"),
        ({"scope.substitutions": []}, "synthetic weights"),
        ({"config.model.layers": 4}, "only the first"),
        ({"config.router_replay": True}, "router replay"),
        ({"config.training.kernels": {"linear": "a:b"}}, "replaces training's linear"),
        ({"config.accuracy": False}, "config.accuracy is false"),
        ({"scope.weights_digest": "0" * 64}, "weights_digest"),
        ({"reasons": ["it failed"]}, "with 1 reasons"),
        ({"kind": "dump"}, "a dump has no sides"),
    ],
)
def test_in_a_report_of_the_first_release(tmp_path, refusal, edits, words):
    folder = shutil.copytree(REFERENCE / "format-1/megatron-30b-a3b", tmp_path / "run")
    assert words in refusal(folder, edits)


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"config.model.name": "qwen3-8b"}, "config_digest"),
        ({"config.generation.engine": "vllm", "config_digest": None}, "config_digest"),
        ({"rules_version": 1}, "fields of a later one"),
    ],
)
def test_in_any_setting_of_a_new_report(tmp_path, refusal, edits, words):
    assert words in refusal(write_run(tmp_path / "run"), edits)


def test_no_real_report_contradicts_itself():
    reports = [parse_report(it.read_bytes()) for it in REFERENCE.rglob(REPORT_FILE)]
    assert {it.config["suite"] for it in reports} >= {"quick", "standard"}
    for report in reports:
        require_consistent(report)


@pytest.mark.parametrize("features", [frozenset(), frozenset(get_args(Feature))])
@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_lists_its_own_marks_and_no_other(suite, features):
    can = Capabilities(("invariant",), features=features)
    capabilities = {"generation": can, "training": can}
    plan = SUITES[suite](Workload([(1, 2, 3)], Sampling(), 1000, 512, capabilities, 0))
    listed = {it.name for it in plan.scenarios} | plan.not_covered.keys()
    assert listed & MARKS.keys() == {name for name, suites in MARKS.items() if suite in suites}
