"""The shipped recipes at full width, on one Hopper GPU."""

import pytest

from tests.end_to_end.command import STOCK, run
from tests.end_to_end.gpu import ON_A_GPU, assert_graphs, assert_nccl, certified, failed, needs
from tests.inline import on_both_sides

pytestmark = ON_A_GPU
needs_te = needs("transformer-engine")
OUR_ATTENTION = on_both_sides("kernels.attention=harnesses.kernels:attention")


@pytest.mark.parametrize("layers", ["local", pytest.param("transformer_engine", marks=needs_te)])
@pytest.mark.parametrize("model", ["tiny-moe", "tiny-hybrid"])
def test_a_tiny_model_certifies_through_graphs_and_a_step(tmp_path, model, layers):
    tiny = [f"model.name={model}", "steps=1", "sampling.max_new_tokens=6"]
    kind = on_both_sides(f"options.transformer_impl={layers}")
    report = certified(tmp_path, "megatron-grpo", *tiny, *kind)
    assert_graphs(report)
    assert report["refits"][1]["moved"] > 0
    assert report["sides"]["training"]["settings"]["moe_grouped_gemm"] == (layers != "local")


def test_the_full_30b_certifies_with_cuda_graphs(tmp_path):
    report = certified(tmp_path, "megatron-30b-a3b")
    assert_graphs(report)
    assert report["routing"]["flipped"] == 0


def test_one_percent_in_attentions_scale_fails_on_the_full_30b(tmp_path):
    wrong = on_both_sides("kernels.attention=tests.faults.kernels:attention_with_a_larger_scale")
    brief = "sampling.max_new_tokens=2", "generation.options.cuda_graph_impl=none"
    report = run(tmp_path / "run", "megatron-30b-a3b", *wrong, *brief, exits=1)
    assert report["tokens"]["mismatched"] == 0
    beyond = [it["operator"] for it in report["operator_accuracy"] if it["error"] > it["limit"]]
    assert beyond == ["attention"]


def test_standard_suspends_the_engine_around_its_refit(tmp_path):
    small = "model.name=tiny-moe", "model.layers=2", "steps=0", "suite=standard"
    report = certified(tmp_path, "megatron-grpo", *small)
    assert_graphs(report)
    assert [(it["trained"], it["moved"] == it["tensors"]) for it in report["refits"]] == [
        (False, True)
    ]


def test_eight_expert_parallel_ranks_certify_over_nccl_with_graphs(tmp_path):
    report = certified(tmp_path, "megatron-ep8", "model.layers=2")
    assert_graphs(report)
    assert_nccl(report, 8, 8)
    assert report["routing"]["compared"] > 0 == report["routing"]["flipped"]


def test_pipeline_stages_refit_from_ranks_that_overlap_their_gathers(tmp_path):
    tiny = "model.name=tiny-moe", "steps=2", "sampling.max_new_tokens=4", "placement=dedicated"
    layouts = "generation.layout.pp=2", "training.layout.ep=2"
    overlap = [f"training.options.overlap_{it}=true" for it in ("grad_reduce", "param_gather")]
    report = certified(tmp_path, "megatron-grpo", *tiny, *layouts, *overlap)
    assert_nccl(report, 2, 2)
    assert [refit["moved"] > 0 for refit in report["refits"][1:]] == [True, True]


def test_18_steps_move_the_weights_and_no_bit_differs(tmp_path):
    report = certified(tmp_path, "megatron-grpo")
    assert report["metrics"]["gen_kl_error"] == 0
    assert [refit["moved"] > 0 for refit in report["refits"][1:]] == [True] * 18


def test_the_same_steps_fail_with_stock(tmp_path):
    # Without Transformer Engine each pass loops over 128 experts, so there are few passes.
    arguments = [*STOCK, *OUR_ATTENTION, "sampling.max_new_tokens=4", "grpo.group_size=2"]
    report = failed(tmp_path, "megatron-grpo", *arguments)
    assert len(report["refits"]) == 19 and report["metrics"]["gen_kl_error"] > 0


@needs_te
def test_native_dense_certifies_with_our_attention(tmp_path):
    report = certified(tmp_path, "megatron-native")
    kinds = {role: side["settings"]["transformer_impl"] for role, side in report["sides"].items()}
    assert kinds == {"generation": "inference_optimized", "training": "transformer_engine"}
