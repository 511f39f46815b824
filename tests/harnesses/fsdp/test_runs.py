"""FSDP2 on real ranks, through updates. Transformers on one rank generates."""

import pytest

from certify.views.scope import setup_rows
from tests.faults.catalogue import kernel
from tests.harnesses.megatron.forked import assert_certified, layout, run_small

slow = pytest.mark.slow
FSDP = "generation.engine=transformers", "training.engine=fsdp"
STEPS = "steps=2", "grpo={learning_rate: 1.0e-3, group_size: 2}"
LORA = "lora={rank: 4, alpha: 6}"


@pytest.mark.parametrize(
    ("model", "sizes", "more"),
    [
        ("tiny-moe", {"dp": 2}, [LORA]),
        ("tiny-dense", {"tp": 2}, []),
        ("tiny-hybrid", {"cp": 2}, ["model.layers=3"]),
        pytest.param("tiny-dense", {}, ["precision.dtype=fp32"], marks=slow),
        pytest.param("tiny-dense", {"tp": 2, "cp": 2}, [LORA], marks=slow),
        pytest.param(
            "tiny-dense", {"cp": 3}, ["training.options.gradient_checkpointing=true"], marks=slow
        ),
        pytest.param("tiny-hybrid", {"tp": 2, "dp": 2}, ["model.layers=4"], marks=slow),
        pytest.param("tiny-moe", {"dp": 3}, ["router_replay=true"], marks=slow),
    ],
    ids=str,
)
def test_each_layout_stays_certified_as_the_weights_move(tmp_path, model, sizes, more):
    settings = *FSDP, *STEPS, "accuracy=true", *layout("training", **sizes), *more
    report = run_small(tmp_path / "run", *settings, model=model)
    assert_certified(report)
    assert report.refits[-1].moved > report.refits[-1].tensors / 2  # With LoRA, experts too.
    assert [it.moved > 0 and not it.differing for it in report.refits[-2:]] == [True, True]
    assert {it.operator for it in report.operator_accuracy} >= {"attention", "linear", "rms_norm"}


@pytest.mark.parametrize("placement", ["colocated", pytest.param("dedicated", marks=slow)])
def test_lora_on_one_rank_moves_only_its_targets(tmp_path, placement):
    settings = FSDP[0], "training.engine=transformers", f"placement={placement}", *STEPS
    report = run_small(tmp_path / "run", *settings, "lora.targets=[q_proj, down_proj]")
    assert_certified(report)
    assert [it.moved for it in report.refits[-2:]] == [4, 4]
    assert "q_proj" in dict(setup_rows(report.config, report.scope))["LoRA"]


@slow
def test_pefts_own_arithmetic_and_stock_kernels_fail(tmp_path):
    stock = "generation.stack=stock", "training.stack=stock", "training.layout.dp=2"
    report = run_small(tmp_path / "run", *FSDP, *STEPS, LORA, *stock)
    assert report.verdict == "FAILED" and report.tokens.mismatched > 0
    assert not any(it.differing for it in report.refits)


@slow
@pytest.mark.parametrize("sizes", [{"tp": 2}, {"cp": 2}], ids=str)
def test_a_fault_is_traced_through_shards_and_adapters(tmp_path, sizes):
    fault = kernel(["training"], "swiglu", "swiglu_with_a_gain")
    settings = *FSDP, LORA, "explain=true", *layout("training", **sizes), *fault
    found = run_small(tmp_path / "run", *settings).divergence
    assert (found.layer, found.operator) == (0, "swiglu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["generation.engine=fsdp"], "cannot generate"),
        (["training.layout.tp=3"], "does not divide the model's"),
        (["training.layout.pp=2"], "training.layout.pp=2 is not supported"),
        (["training.layout.cp=2", "training.stack=stock"], "no context parallelism"),
        (["generation.layout.cp=2"], "Only training has context parallelism"),
        (["training.options.gradient_checkpointing=2"], "not true or false"),
        (["training.options.use_cache=true"], "would be ignored"),
        (["training.engine=megatron", LORA], "lora is not supported"),
        (["lora.targets=[none_such]"], "PEFT refuses lora.targets"),
    ],
    ids=str,
)
def test_what_it_cannot_run_is_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        run_small(tmp_path / "run", *FSDP, *settings)
