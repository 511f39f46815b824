"""The blocks of Gemma 3, GPT-OSS, DeepSeek-V3, Qwen3.5 and latent experts, on real ranks."""

import pytest

from tests import checkpoints
from tests.harnesses.fsdp.test_gradients import compare_with_one_rank
from tests.harnesses.fsdp.test_runs import FSDP, LORA, STEPS
from tests.harnesses.megatron.forked import assert_certified, layout, run_small
from tests.harnesses.transformers.test_block_runs import each_block_once, save_in_mxfp4
from tests.inline import on_both_sides

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("model", "sizes", "more"),
    [
        ("tiny-latent-experts", {"dp": 2}, []),
        ("tiny-gemma", {"tp": 2}, []),
        ("tiny-gpt-oss", {"dp": 2}, ["router_replay=true"]),
        ("tiny-gpt-oss", {"tp": 2, "cp": 2}, []),
        ("tiny-mla", {"tp": 2}, [LORA]),
        ("tiny-mla", {"cp": 2}, ["training.options.gradient_checkpointing=true"]),
        ("tiny-deltanet", {"tp": 2}, []),
        ("tiny-deltanet-dense", {"cp": 2}, [LORA]),
    ],
    ids=str,
)
def test_each_layout_stays_certified_as_the_weights_move(tmp_path, model, sizes, more):
    settings = *FSDP, *STEPS, "steps=1", "accuracy=true", each_block_once(model)
    report = run_small(
        tmp_path / "run", *settings, *layout("training", **sizes), *more, model=model
    )
    assert_certified(report)
    assert report.refits[-1].moved > 0 and not report.refits[-1].differing
    assert {it.operator for it in report.operator_accuracy} >= {"attention", "linear", "rms_norm"}


@slow
@pytest.mark.parametrize(
    ("model", "sizes", "lora", "padding"),
    [
        ("tiny-gemma", {"tp": 2}, False, "packed"),
        ("tiny-gpt-oss", {"tp": 2, "cp": 2}, False, "left"),
        ("tiny-mla", {"tp": 2, "cp": 2}, False, "packed"),
        ("tiny-mla", {"tp": 2}, True, "right"),
        ("tiny-deltanet", {"tp": 2, "cp": 2}, False, "left"),
    ],
    ids=str,
)
def test_gradients_and_writes_match_those_of_one_rank(tmp_path, model, sizes, lora, padding):
    compare_with_one_rank(tmp_path, model, 2, sizes, lora, padding)


@slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5_moe", "mxfp4"])
def test_shards_load_from_a_checkpoints_files(tmp_path, kind):
    folder = tmp_path / "model"
    save_in_mxfp4(folder) if kind == "mxfp4" else checkpoints.save(kind, folder)
    assert_certified(run_small(tmp_path / "run", *FSDP, "training.layout.dp=2", model=folder))


@slow
@pytest.mark.parametrize(
    ("model", "sizes"),
    [("tiny-gemma", {"tp": 2}), ("tiny-deltanet", {"tp": 2}), ("tiny-mla", {"dp": 2})],
    ids=str,
)
def test_stock_fails_by_rounding_alone(tmp_path, model, sizes):
    settings = *FSDP, *STEPS, "steps=1", *on_both_sides("stack=stock"), "precision.dtype=fp32"
    report = run_small(tmp_path / "run", *settings, *layout("training", **sizes), model=model)
    assert report.verdict == "FAILED" and report.metrics.max_abs_diff < 1e-3, report.error
    assert report.refits[-1].moved > 0 and not report.refits[-1].differing


@pytest.mark.parametrize(
    ("model", "missing"), [("tiny-gpt-oss", "attention sinks"), ("tiny-mla", "latent attention")]
)
def test_stock_refuses_to_split_what_would_get_wrong_gradients(tmp_path, model, missing):
    settings = *FSDP, "training.stack=stock", "training.layout.tp=2"
    with pytest.raises(ValueError, match=f"cannot split {missing}"):
        run_small(tmp_path / "run", *settings, model=model)
