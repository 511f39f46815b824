"""SGLang on one Hopper GPU."""

import subprocess

import pytest

from tests.end_to_end.gpu import ON_A_GPU, assert_graphs
from tests.harnesses.sglang.environment import NEEDS_SGLANG, PYTHON, observed, run_sglang

pytestmark = [*ON_A_GPU, NEEDS_SGLANG]
OWN_KERNELS = (
    "generation.options.attention_backend=triton",
    "generation.options.disable_prefill_cuda_graph=true",
    "generation.options.cuda_graph_max_bs_decode=8",
)


def test_the_full_8b_shape_is_certified_with_graphs(tmp_path):
    report = run_sglang(tmp_path, "sglang-8b")
    assert report["verdict"] == "CERTIFIED" and report["scope"]["device"] == "cuda"
    assert_graphs(report)
    assert observed(report, "eager")["graph_replays"] == 0


def test_graphs_follow_a_refit_of_a_small_mixture(tmp_path):
    small = "model.name=tiny-moe", "steps=1", "sampling.max_new_tokens=8"
    report = run_sglang(tmp_path, "sglang-grpo", *small)
    assert report["verdict"] == "CERTIFIED" and report["routing"]["compared"] > 0
    assert_graphs(report)


@pytest.mark.parametrize("stack", ["native", "stock"])
def test_its_own_kernels_differ_from_the_trainers(tmp_path, stack):
    if subprocess.run([PYTHON, "-m", "pip", "show", "--quiet", "sglang-kernel"]).returncode:
        pytest.skip("needs sglang-kernel: set CERTIFY_TEST_SGLANG to a whole install")
    brief = "model.layers=3", "suite=quick", "accuracy=false", "explain=false"
    settings = *brief, *OWN_KERNELS, f"generation.stack={stack}"
    report = run_sglang(tmp_path, "sglang-8b", *settings, exits=1)
    assert report["tokens"]["mismatched"] > 0
    assert stack == "stock" or report["tokens"]["generation_drift"] == 0
