"""The shipped recipes at full width, on one Hopper GPU."""

from importlib.util import find_spec

import pytest

from tests.end_to_end.command import STOCK, run
from tests.inline import on_both_sides

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
needs_te = pytest.mark.skipif(not find_spec("transformer_engine"), reason="no Transformer Engine")
OUR_ATTENTION = on_both_sides("kernels.attention=harnesses.kernels:attention")


def certified(report):
    tokens = report["tokens"]
    return report["verdict"] == "CERTIFIED" and tokens["compared"] > 0 == tokens["mismatched"]


def test_a_tiny_model_certifies_through_graphs_and_a_step(tmp_path):
    tiny = ["model.name=tiny-moe", "steps=1", "sampling.max_new_tokens=6", "explain=false"]
    report = run(tmp_path / "run", "megatron-grpo", *tiny)
    assert certified(report) and report["refits"][1]["moved"] > 0
    assert report["scenarios"][0]["observed"]["generation"]["graph_replays"] > 0


def test_the_full_30b_certifies_with_cuda_graphs(tmp_path):
    report = run(tmp_path / "run", "megatron-30b-a3b", "explain=false")
    assert certified(report) and report["routing"]["flipped"] == 0
    assert report["sides"]["generation"]["settings"]["cuda_graph_impl"] == "local"
    assert report["scenarios"][0]["observed"]["generation"]["graph_replays"] > 0


def test_eight_expert_parallel_ranks_share_the_card(tmp_path):
    smaller = ["model.layers=28", "sampling.max_new_tokens=6", "explain=false"]
    report = run(tmp_path / "run", "megatron-ep8", *smaller)
    assert certified(report) and report["routing"]["flipped"] == 0
    assert all(len(side["ranks"]) == 8 for side in report["sides"].values())


def test_18_steps_move_the_weights_and_no_bit_differs(tmp_path):
    report = run(tmp_path / "run", "megatron-grpo", "explain=false")
    assert certified(report) and report["metrics"]["gen_kl_error"] == 0
    assert [refit["moved"] > 0 for refit in report["refits"][1:]] == [True] * 18


def test_the_same_steps_fail_with_stock(tmp_path):
    # Without Transformer Engine each pass loops over 128 experts, so there are few passes.
    arguments = [*STOCK, *OUR_ATTENTION, "sampling.max_new_tokens=4", "grpo.group_size=2"]
    report = run(tmp_path / "run", "megatron-grpo", *arguments, exits=1)
    assert report["error"] is None and len(report["refits"]) == 19
    assert report["tokens"]["mismatched"] > 0 and report["metrics"]["gen_kl_error"] > 0


@needs_te
def test_native_dense_certifies_with_the_workspace_setting(tmp_path):
    report = run(tmp_path / "run", "megatron-native", "explain=false")
    assert certified(report)
    kinds = {role: side["settings"]["transformer_impl"] for role, side in report["sides"].items()}
    assert kinds == {"generation": "inference_optimized", "training": "transformer_engine"}
