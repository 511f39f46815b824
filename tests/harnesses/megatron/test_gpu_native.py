"""Megatron's own invariant mode with no substitute, on one Hopper GPU."""

import torch

from certify.core.schema import ROLES
from tests.end_to_end.gpu import (
    ON_A_GPU,
    assert_graphs,
    assert_nccl,
    certified,
    failed,
    needs,
    slim,
)
from tests.inline import on_both_sides

pytestmark = [*ON_A_GPU, needs("transformer-engine", "flash-attn-4")]
needs_mamba = needs("mamba-ssm", "causal-conv1d")
TP2 = "layout={tp: 2, sequence_parallel: true}"
BRIEFLY = "model.layers=2", "sampling.max_new_tokens=8"


def test_dense_certifies_with_flash_attention(tmp_path):
    report = certified(tmp_path, "megatron-native-flash")
    assert_graphs(report)
    assert not [it for it in report["scope"]["substitutions"] if it.startswith(ROLES)]
    assert all("flash-attn-4" in side["versions"] for side in report["sides"].values())


def test_dense_stays_certified_through_a_step(tmp_path):
    model = slim(tmp_path, "qwen3-8b")
    report = certified(tmp_path, "megatron-native-flash", *model, *BRIEFLY, "steps=1")
    assert report["refits"][1]["moved"] > 0


def test_dense_at_tp2_with_sequence_parallelism(tmp_path):
    report = certified(tmp_path, "megatron-native-flash", *BRIEFLY, *on_both_sides(TP2))
    assert_graphs(report)
    assert_nccl(report, 2, 2)


def test_unequal_tp_goes_through_megatrons_own_setting(tmp_path):
    unequal = "placement=dedicated", f"training.{TP2}"
    report = certified(tmp_path, "megatron-native-flash", *BRIEFLY, *unequal)
    peers = [it["settings"]["batch_invariant_peer_tp_size"] for it in report["sides"].values()]
    assert peers == [2, 1]


@needs_mamba
def test_nemotron_certifies(tmp_path):
    assert_graphs(certified(tmp_path, "megatron-native-nemotron"))


@needs_mamba
def test_nemotron_fails_in_its_scan_with_mamba_deterministic_alone(tmp_path):
    pinned = on_both_sides("options.env.MAMBA_DETERMINISTIC='1'")
    found = failed(tmp_path, "megatron-native-nemotron", "accuracy=false", *pinned)["divergence"]
    assert (found["layer"], found["inconsistent"]) == (0, []) and "mamba_scan" in found["fused"]


@needs_mamba
def test_the_tile_that_mamba_deterministic_pins_rounds_otherwise(monkeypatch):
    """It takes mamba-ssm's smallest, of one head. Megatron pins its own copy of the kernel."""
    from mamba_ssm.ops.triton import ssd_chunk_state as training
    from megatron.core.ssm.ops.mamba2 import ssd_chunk_state as generation
    from megatron.core.tuning.selection import cheapest

    dt, a = torch.randn(128, 64, device="cuda").bfloat16(), -torch.rand(64, device="cuda")
    kernel, bounds = generation._chunk_cumsum_fwd_kernel, torch.tensor([0, 128]).int().cuda()
    monkeypatch.setattr(kernel, "configs", [cheapest(kernel.configs)])
    pinned = generation._chunk_cumsum_fwd(dt, a, 128, bounds, dt_softplus=True)[0]
    kernel, equal = training._chunk_cumsum_fwd_kernel, []
    for config in kernel.configs:
        monkeypatch.setattr(kernel, "configs", [config])
        sums = training._chunk_cumsum_fwd(dt[None], a, 128, dt_softplus=True)[0][0]
        if torch.equal(sums.view(torch.int32), pinned.view(torch.int32)):
            equal.append(config.kwargs["BLOCK_SIZE_H"])
    assert equal == [2]


@needs_mamba
def test_nemotron_fails_with_stock(tmp_path):
    stock = *on_both_sides("stack=stock"), "sampling.max_new_tokens=8", "explain=false"
    report = failed(tmp_path, "megatron-native-nemotron", *stock)
    assert all(
        it["error"] <= it["limit"] for it in report["accuracy"] + report["operator_accuracy"]
    )
