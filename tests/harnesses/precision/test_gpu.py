"""The shipped MXFP8 configs at full width, on one Hopper GPU."""

import pytest
import torch

from certify.report.schema import Report
from tests.end_to_end.command import certify, run
from tests.harnesses.precision.recipes import experts, quantised
from tests.inline import on_both_sides

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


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


def test_four_expert_parallel_ranks_certify_across_two_steps(tmp_path):
    layers = 6 if torch.cuda.get_device_properties(0).total_memory > 130 * 2**30 else 4
    # One rank cannot use what another has cached in fragments.
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    report = certified(tmp_path, "mxfp8-ep4", f"model.layers={layers}", **allocator)
    assert quantised(report) == experts(f"1-{layers - 2}")
    assert [refit.moved > 0 for refit in report.refits[1:]] == [True, True]
    assert all(len(side.ranks) == 4 for side in report.sides.values())


def test_native_mxfp8_is_refused_on_a_gpu_without_it(tmp_path):
    if torch.cuda.get_device_capability()[0] >= 10:
        pytest.skip("this GPU has an MXFP8 matmul")
    done = certify("run", "mxfp8-30b-a3b", *on_both_sides("stack=native"), "--out", tmp_path / "a")
    assert done.returncode == 2 and "has no MXFP8 matmul" in " ".join(done.stderr.split())
