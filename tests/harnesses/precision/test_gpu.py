"""The shipped FP8 configs at full width, on one Hopper GPU."""

from types import SimpleNamespace

import pytest
import torch

from certify.report.schema import Report
from harnesses.kernels.mxfp8 import round_to_mxfp8
from tests.end_to_end import gpu
from tests.end_to_end.command import certify, run
from tests.harnesses.precision.recipes import STORED, by_pattern, config, experts, quantised
from tests.inline import on_both_sides

pytestmark = gpu.ON_A_GPU


def certified(folder, *arguments, **variables):
    report = Report.model_validate(run(folder / "run", *arguments, "explain=false", **variables))
    assert report.verdict == "CERTIFIED" and report.tokens.compared > 0 == report.routing.flipped
    assert any("emulated" in note for note in report.scope.substitutions)
    return report


def test_tiny_moe_certifies_across_steps_with_cuda_graphs(tmp_path):
    settings = [*on_both_sides("engine=megatron"), "placement=colocated"]
    settings.append("generation.options.use_cuda_graphs_for_non_decode_steps=false")
    report = certified(tmp_path, "mxfp8-tiny-moe", *settings, "sampling.max_new_tokens=8")
    assert quantised(report) == experts("1-2")
    assert report.scenarios[-1].observed["generation"]["graph_replays"] > 0


def test_the_full_30b_certifies_with_routed_experts_in_mxfp8(tmp_path):
    report = certified(tmp_path, "mxfp8-30b-a3b")
    assert quantised(report) == experts("2-43")
    assert report.scenarios[0].observed["generation"]["graph_replays"] > 0


def test_four_expert_parallel_ranks_certify_across_two_steps_over_nccl(tmp_path):
    written = gpu.certified(tmp_path, "mxfp8-ep4", "model.layers=3")
    gpu.assert_graphs(written)
    gpu.assert_nccl(written, 4, 4)
    report = Report.model_validate(written)
    assert quantised(report) == experts("1")
    assert [refit.moved > 0 for refit in report.refits[1:]] == [True, True]


@gpu.needs("transformer-engine", "flash-attn-4")
@pytest.mark.parametrize("placement", ["dedicated", "colocated"])
def test_stock_takes_a_blockwise_recipe_and_refits_its_storage(tmp_path, placement):
    settings = "model.layers=3", f"placement={placement}", "grpo.learning_rate=1e-3"
    model = gpu.slim(tmp_path, "qwen3-30b-a3b")
    written = gpu.failed(tmp_path, "blockwise-30b-a3b", *model, *settings, "explain=false")
    report = Report.model_validate(written)
    assert quantised(report) == experts("1", *["blockwise/blockwise"] * 2)
    assert not any(report.precision.unapplied.values())
    assert report.refits[1].moved > 0 and not any(it.differing for it in report.refits)
    assert all(it.error <= it.limit for it in (*report.accuracy, *report.operator_accuracy))


@gpu.needs("transformer-engine", "flash-attn-4")
def test_native_takes_a_blockwise_recipe_for_dense_mlps(tmp_path):
    rule = STORED | {"fp8_quantization_recipe": "blockwise"}
    recipe = by_pattern(tmp_path, {"*.mlp.linear_fc?": config(rule)})
    settings = [f"precision.recipe={recipe}", "precision.first_layers_bf16=1", "model.layers=2"]
    settings += ["generation.options.transformer_impl=transformer_engine", "placement=dedicated"]
    settings += ["steps=1", "grpo.learning_rate=1e-3", "sampling.max_new_tokens=8"]
    settings += gpu.slim(tmp_path, "qwen3-8b")
    report = Report.model_validate(gpu.certified(tmp_path, "megatron-native-flash", *settings))
    sides = ("blockwise/blockwise",) * 2
    assert quantised(report) == {(f"mlp.linear_fc{n}", "1"): sides for n in (1, 2)}
    assert report.refits[1].moved > 0


@gpu.needs("megatron-core")
def test_megatrons_own_mxfp8_storage_is_written_in_place_and_read_back():
    from megatron.core.inference.quantization.mxfp8_tensor import MXFP8Tensor

    from harnesses.megatron.compat.fp8 import Fp8Weight

    old, new = torch.randn(2, 256, 128, device="cuda", dtype=torch.bfloat16)
    linear = SimpleNamespace(weight=MXFP8Tensor.from_bf16(old, backend="triton"))
    weight, address = Fp8Weight(linear, "weight"), linear.weight.data.data_ptr()
    for places in torch.arange(256, device="cuda").chunk(2):
        weight.write(0, places, new[places])
    assert torch.equal(weight.read(), round_to_mxfp8(new))
    assert linear.weight.data.data_ptr() == address


def test_native_mxfp8_is_refused_on_a_gpu_without_it(tmp_path):
    if torch.cuda.get_device_capability()[0] >= 10:
        pytest.skip("this GPU has an MXFP8 matmul")
    done = certify("run", "mxfp8-30b-a3b", *on_both_sides("stack=native"), "--out", tmp_path / "a")
    assert done.returncode == 2 and "has no MXFP8 matmul" in " ".join(done.stderr.split())
