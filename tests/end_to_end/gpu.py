"""What the tests on a GPU share."""

import json
from importlib import metadata

import pytest

from certify.families import presets
from tests.end_to_end.command import run

ON_A_GPU = [pytest.mark.gpu, pytest.mark.slow]


def needs(*distributions):
    missing = [it for it in distributions if not [*metadata.distributions(name=it)]]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def slim(folder, preset):
    """A preset's widths, with a vocabulary and experts that leave room for Adam."""
    experts = {"num_experts": 16} if "num_experts" in presets()[preset] else {}
    (model := folder / "model").mkdir()
    (model / "config.json").write_text(
        json.dumps(presets()[preset] | experts | {"vocab_size": 8192})
    )
    return f"model.name={model}", "model.weights=synthetic"


def certified(folder, *arguments, **variables):
    report = run(folder / "run", *arguments, **variables)
    assert report["verdict"] == "CERTIFIED" and report["scope"]["device"] == "cuda"
    assert report["tokens"]["compared"] > 0 == report["tokens"]["mismatched"]
    return report


def failed(folder, *arguments):
    report = run(folder / "run", *arguments, exits=1)
    assert report["error"] is None and report["tokens"]["mismatched"] > 0
    return report


def assert_graphs(report):
    assert report["scenarios"][0]["observed"]["generation"]["graph_replays"] > 0


def assert_nccl(report, generation, training):
    """With these numbers of ranks. The report says whether they shared a card."""
    for role, count in ("generation", generation), ("training", training):
        side = report["sides"][role]
        assert len(side["ranks"]) == count and side["collectives"] == "nccl"
        if len(set(side["ranks"])) < count:
            assert f"{count} ranks share a GPU" in " ".join(report["scope"]["substitutions"])
    assert "gloo" not in " ".join(report["scope"]["substitutions"])
