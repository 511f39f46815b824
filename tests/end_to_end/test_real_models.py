"""Real checkpoints on the CPU, and the full shapes on a GPU."""

import pytest

from tests.end_to_end.command import STOCK, certify, run
from tests.faults.catalogue import BOTH, kernel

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


@pytest.mark.slow
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", GRANITE])
def test_one_percent_in_attentions_scale_fails_on_a_real_model(tmp_path, model):
    wrong = kernel(BOTH, "attention", "attention_with_a_larger_scale")
    brief = f"model.name={model}", "sampling.max_new_tokens=2"
    report = run(tmp_path / "run", *brief, *wrong, exits=1)
    beyond = [it["operator"] for it in report["operator_accuracy"] if it["error"] > it["limit"]]
    assert beyond == ["attention"]


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["qwen3-8b", "qwen3-30b-a3b"])
class TestFullShapes:
    def test_invariant_certifies(self, tmp_path, model):
        report = run(tmp_path / "run", f"model.name={model}")
        assert (report["verdict"], report["scope"]["device"]) == ("CERTIFIED", "cuda")

    def test_stock_fails(self, tmp_path, model):
        report = run(tmp_path / "run", f"model.name={model}", *STOCK, exits=1)
        assert report["tokens"]["mismatched"] > 0
