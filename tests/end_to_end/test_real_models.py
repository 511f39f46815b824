"""Real checkpoints on the CPU, and the full shapes on a GPU."""

import pytest

from tests.end_to_end.command import STOCK, certify, run

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_the_default_run_certifies_a_real_model(tmp_path):
    report = run(tmp_path / "run")
    assert report["verdict"] == "CERTIFIED"
    assert report["config"]["model"]["name"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert report["scope"]["substitutions"] == []
    assert report["tokens"]["compared"] > 400
    assert certify("verify", tmp_path / "run").returncode == 0


@pytest.mark.slow
def test_the_default_run_fails_on_stock_kernels(tmp_path):
    report = run(tmp_path / "run", *STOCK, exits=1)
    assert report["tokens"]["mismatched"] > 0


@pytest.mark.slow
def test_a_real_mixture_of_experts_certifies(tmp_path):
    report = run(tmp_path / "run", f"model.name={GRANITE}")
    assert report["verdict"] == "CERTIFIED"
    assert all(side["kernel_calls"]["experts"] for side in report["sides"].values())


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["qwen3-8b", "qwen3-30b-a3b"])
class TestFullShapes:
    def test_invariant_certifies(self, tmp_path, model):
        report = run(tmp_path / "run", f"model.name={model}")
        assert (report["verdict"], report["scope"]["device"]) == ("CERTIFIED", "cuda")

    def test_stock_fails(self, tmp_path, model):
        report = run(tmp_path / "run", f"model.name={model}", *STOCK, exits=1)
        assert report["tokens"]["mismatched"] > 0
