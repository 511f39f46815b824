"""vLLM's real engine generates, and a trainer's ranks score."""

import pytest

from tests.end_to_end import gpu
from tests.harnesses.megatron.forked import assert_certified
from tests.harnesses.vllm.forked import run_forked

pytestmark = pytest.mark.slow
# Ranks that share a card gather each pass's weights over sockets. vLLM's sleep needs it alone.
BRIEFLY = "steps=0", "sampling.max_new_tokens=8", "training.layout.dp=null"
BRIEFLY += "grpo={prompts_per_step: 1, group_size: 2}", "generation.options.enable_sleep_mode=false"
STEPS = "steps=2", "grpo.learning_rate=1e-3"


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("tiny-moe", ["training.layout.dp=2"]),
        ("tiny-dense", ["training.layout.tp=2"]),
        ("tiny-moe", ["lora.rank=8", "generation.layout={tp: 2, etp: 2}"]),
    ],
    ids=str,
)
def test_fsdp_stays_certified_through_two_steps(tmp_path, model, settings):
    report = run_forked(
        tmp_path / "run", "model.layers=2", *STEPS, *settings, model=model, trainer="fsdp"
    )
    assert_certified(report)
    assert [it.moved > 0 for it in report.refits[-2:]] == [True, True]


@pytest.mark.parametrize("trainer", ["fsdp", "megatron"])
def test_cp2_certifies_under_standard(tmp_path, trainer):
    settings = "model.layers=2", "training.layout.cp=2", "suite=standard", "accuracy=true"
    report = run_forked(tmp_path / "run", *settings, trainer=trainer)
    assert_certified(report)
    assert any(it.observed["training"].get("packed_sequences") for it in report.scenarios)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        pytest.param("fsdp", ["training.layout.dp=2", "steps=2"], id="dp2"),
        pytest.param("fsdp", ["training.layout.tp=2", "steps=2"], id="tp2"),
        pytest.param("fsdp", ["training.layout.cp=2"], id="fsdp-cp2"),
        pytest.param("megatron", ["training.layout.cp=2"], id="megatron-cp2"),
    ],
)
def test_four_layers_of_the_30b_certify_over_nccl(tmp_path, engine, settings):
    report = gpu.certified(tmp_path, "vllm-fsdp", *BRIEFLY, f"training.engine={engine}", *settings)
    gpu.assert_graphs(report)
    training = report["sides"]["training"]
    assert (len(training["ranks"]), training["collectives"]) == (2, "nccl")
