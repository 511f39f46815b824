"""This environment's vLLM on one Hopper GPU, with the model runner that it takes there."""

import pytest

from tests.end_to_end import gpu

pytestmark = gpu.ON_A_GPU
# Asleep, vLLM asserts that nothing else took the card's memory.
VLLM = "generation.engine=vllm", "generation.options.enable_sleep_mode=false", "explain=false"
SMALL = *VLLM, "suite=standard", "accuracy=false", "sampling.max_new_tokens=8"


def test_the_full_qwen3_8b_certifies_with_graphs(tmp_path):
    gpu.assert_graphs(gpu.certified(tmp_path, "qwen3-8b", *VLLM))


@pytest.mark.parametrize(("model", "layers"), [("dense", 2), ("moe", 2), ("hybrid", 3)])
def test_a_small_model_certifies_under_standard(tmp_path, model, layers):
    report = gpu.certified(tmp_path, f"tiny-{model}", f"model.layers={layers}", *SMALL)
    gpu.assert_graphs(report)
    assert report["sides"]["generation"]["settings"]["async_scheduling"]


@pytest.mark.parametrize("stack", ["native", "stock"])
def test_its_own_kernels_run_and_differ_from_the_trainers(tmp_path, stack):
    own = f"generation.stack={stack}", "generation.options.enforce_eager=true"
    gpu.failed(tmp_path, "qwen3-8b", "model.layers=2", "accuracy=false", *VLLM, *own)
