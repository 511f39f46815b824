"""The hybrid recipes on one Hopper GPU."""

from importlib.util import find_spec

import pytest

from tests.end_to_end.command import run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.parametrize("engine", ["megatron", "vllm"]),
]


def certify_with_graphs(folder, engine, *overrides):
    if not find_spec(engine):
        pytest.skip(f"needs {engine}")
    report = run(folder / "run", f"{engine}-nemotron-3-nano", *overrides)
    assert report["verdict"] == "CERTIFIED" and report["scope"]["device"] == "cuda"
    assert report["scenarios"][0]["observed"]["generation"]["graph_replays"] > 0
    assert report["routing"]["compared"] > 0 == report["routing"]["flipped"]
    return report


def test_a_tiny_hybrid_certifies_through_graphs_and_a_step(tmp_path, engine):
    tiny = "model.name=tiny-hybrid", "steps=1"
    assert certify_with_graphs(tmp_path, engine, *tiny)["refits"][1]["moved"] > 0


def test_the_full_nemotron_3_nano_certifies(tmp_path, engine):
    assert certify_with_graphs(tmp_path, engine)["accuracy"]
