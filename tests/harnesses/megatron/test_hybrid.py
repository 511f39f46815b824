"""Nemotron-H hybrids in Megatron's `HybridModel` and its dynamic engine."""

import pytest

from certify.core.errors import UsageError
from tests.faults.running import only
from tests.harnesses.transformers.test_hybrid import STATEFUL
from tests.inline import on_both_sides

pytest.importorskip("megatron.core")

from tests.harnesses.megatron.forked import run_forked


def run(folder, *overrides):
    return run_forked(folder / "run", *overrides, model="tiny-hybrid")


def certified(folder, *overrides):
    report = run(folder, *overrides)
    assert report.verdict == "CERTIFIED", (report.reasons, report.error)
    return report


def test_states_survive_every_schedule_and_agree_with_transformers(tmp_path):
    with only(*STATEFUL):
        report = certified(
            tmp_path, "suite=standard", "model.layers=5", "training.engine=transformers"
        )
    assert {scenario.name for scenario in report.scenarios} == set(STATEFUL)


def test_batches_padded_to_a_graphs_shape_keep_their_bits(tmp_path):
    """Given sizes for graphs, the engine pads decodes, prefills and rows to them on a CPU too."""
    sizes = "generation.options={num_cuda_graphs: 4, max_requests: 64}"
    with only("arrivals"):
        report = certified(tmp_path, "suite=standard", "model.layers=3", sizes)
    observed = report.scenarios[0].observed["generation"]
    assert observed["padding_rows"] > 63 * observed["forward_passes"]  # Beyond alignment's own.
    assert observed["graph_replays"] == 0  # No graph was captured.


@pytest.mark.slow
def test_a_step_is_refitted_into_transformers(tmp_path):
    with only("generation-vs-scoring"):
        report = certified(tmp_path, "generation.engine=transformers", "steps=1")
    assert report.refits[-1].moved > report.refits[-1].tensors / 2


@pytest.mark.parametrize(
    ("role", "operator", "fault"),
    [
        ("generation", "mamba_scan", "scan_that_reads_padding"),
        pytest.param(
            "training", "causal_conv", "conv_that_crosses_sequences", marks=pytest.mark.slow
        ),
    ],
)
def test_a_planted_fault_is_traced(tmp_path, role, operator, fault):
    setting = f"{role}.kernels.{operator}=tests.faults.hybrid:{fault}"
    with only("generation-vs-scoring"):
        report = run(tmp_path, setting, "explain=true")
    assert report.verdict == "FAILED", report.reasons
    assert (report.divergence.layer, report.divergence.operator) == (0, operator)


@pytest.mark.slow
def test_the_preset_certifies_under_standard(tmp_path):
    assert certified(tmp_path, "suite=standard", "accuracy=true").accuracy


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts",
    [
        ["generation.layout={tp: 2, etp: 2}", "training.layout={pp: 2}", "steps=1"],
        ["generation.layout={pp: 2}", "training.layout={tp: 2, sequence_parallel: true}"],
        [*on_both_sides("layout.ep=2"), "placement=colocated", "steps=1", "router_replay=true"],
    ],
    ids=["tp-pp", "pp-sp", "ep"],
)
def test_layouts_agree(tmp_path, layouts):
    with only("generation-vs-scoring"):
        certified(tmp_path, *layouts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("training.stack=stock", "own hybrid stack needs Transformer Engine and mamba-ssm"),
        ("generation.options.prefix_caching_mamba_gb=1", "is not supported with a hybrid"),
        (
            "generation.layout.pp=4",
            "leaves a stage with the layers MoE, Mamba2, and Megatron cannot",
        ),
    ],
)
def test_what_megatron_cannot_run_is_refused(tmp_path, setting, message):
    with pytest.raises(UsageError, match=message):
        run(tmp_path, setting)
