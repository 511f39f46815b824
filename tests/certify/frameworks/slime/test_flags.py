"""slime's flags."""

import shlex

import pytest

from certify.families import presets
from tests.certify.frameworks.launch import account, check, failing, fix_of, refusals
from tests.certify.frameworks.nemo_rl.samples import model_folder

JOB = shlex.split(
    "--hf-checkpoint tiny-moe --colocate --eval-prompt-data maths a.jsonl --lr 3e-6 "
    "--rollout-top-k -1 --rollout-temperature=0.6 --tensor-model-parallel-size 2 "
    "--sequence-parallel --moe-router-dtype fp32 --attention-dropout 0 --hidden-dropout 0 "
    "--rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.5 --sglang-cuda-graph-bs 4"
)


def hooks(capsys):
    fix = check(capsys, "slime", JOB)[1]["reasons"][0]["fix"]
    return fix.removeprefix("Add ").partition(",")[0].split()


def test_both_sides_take_their_flags():
    config = account("slime", [*JOB, "--no-rope-fusion", "--train-env-vars", '{"A": "1"}'])[0]
    generation, training = config.generation, config.training
    assert (generation.engine, generation.layout.tp, generation.layout.etp) == ("sglang", 2, 2)
    assert generation.options == {"cuda_graph_bs": [4]}
    assert (training.engine, training.layout.etp, training.layout.sequence_parallel) == (
        "megatron",
        2,
        True,
    )
    assert training.options == {"apply_rope_fusion": False, "env": {"A": "1"}}
    assert (config.sampling.temperature, config.sampling.top_k) == (0.6, None)


def test_the_fix_for_stock_kernels_is_slimes_own_flags(capsys):
    found = check(capsys, "slime", [*JOB, *hooks(capsys), "--context-parallel-size", "2"])[1]
    stacks = [found["config"][role]["stack"] for role in ("generation", "training")]
    assert (stacks, found["reasons"]) == (["invariant"] * 2, [])
    for flags, key in (
        (hooks(capsys)[2:], "--custom-megatron-init-path"),
        ([*hooks(capsys), "--rollout-top-p", "0.9"], "--rollout-top-p"),
    ):
        assert [it["key"] for it in check(capsys, "slime", [*JOB, *flags])[1]["reasons"]] == [key]


def test_a_flag_that_contradicts_config_json_is_a_reason(tmp_path, capsys):
    folder, _ = model_folder(tmp_path, "tiny-moe")
    chosen = presets()["tiny-moe"]["num_experts_per_tok"]
    job = [*JOB, *hooks(capsys), "--hf-checkpoint", folder.partition("=")[2], "--moe-router-topk"]
    found = check(capsys, "slime", [*job, str(chosen + 1)])[1]
    assert fix_of(found, "--moe-router-topk") == f"--moe-router-topk={chosen}"
    assert "--moe-router-topk" in [it["key"] for it in found["unsupported"]]
    assert "--moe-router-topk" not in failing(check(capsys, "slime", [*job, str(chosen)])[1])
    scaled = check(capsys, "slime", [*job, str(chosen + 1)], "model.name=tiny-moe")[1]
    assert "--moe-router-topk" not in failing(scaled)


def test_latent_attention_has_flags_of_its_own(tmp_path, capsys):
    folder, _ = model_folder(tmp_path, "tiny-mla")
    job = [*JOB, "--hf-checkpoint", folder.partition("=")[2], "--qk-layernorm", "--kv-channels=40"]
    found = check(capsys, "slime", [*job, "--v-head-dim=40", "--kv-lora-rank=512"])[1]
    assert fix_of(found, "--kv-lora-rank") == "--kv-lora-rank=64"
    assert not {"--qk-layernorm", "--kv-channels", "--v-head-dim"} & set(failing(found))


def test_no_flag_that_affects_numerics_is_dropped_and_no_value_crashes():
    changes = [
        "--attention-backend=fused",
        "--attention-dropout=0.1",
        "--batch-invariant-mode",
        "--context-parallel-size=2",
        "--custom-megatron-before-log-prob-hook-path=mine.hook",
        "--custom-model-provider-path=mine.model",
        "--fp16",
        "--fp8-format=e4m3",
        "--moe-expert-capacity-factor=1",
        "--moe-router-dtype=fp64",
        "--partial-rollout",
        "--rollout-top-p=0.9",
        "--rotary-base=5",
        "--sglang-attention-backend=triton",
        "--sglang-dtype=float16",
        "--sglang-enable-deterministic-inference",
        "--sglang-ep-size=2",
        "--sglang-kv-cache-dtype=fp8_e4m3",
        "--train-backend=fsdp",
        "--update-weights-interval=2",
        "--use-dynamic-batch-size",
        "--use-rollout-routing-replay",
        "--a-fusion-of-next-year",
    ]
    before = account("slime", JOB)
    assert [it for it in changes if account("slime", [*JOB, it]) == before] == []
    assert account("slime", ["python3", "train_async.py", *JOB]) != before
    secrets = ["--wandb-key", "hunter2", "--sglang-api-key", "hunter2"]
    assert account("slime", ["python3", "train.py", *JOB, *secrets, "--use-tis"]) == before
    names = [it.partition("=")[0] for it in (*changes, *JOB) if it.startswith("--")]
    wrong = ([*JOB, name, *it] for name in names for it in (["1", "2"], ['{"a": 1}'], ["x"], []))
    assert refusals("slime", wrong) > 20


def test_an_override_after_the_flags_is_not_taken_for_a_value():
    assert account("slime", [*JOB, "--balance-data", "model.layers=1"])[0].model.layers == 1


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("\u2014fp16", "Check its dashes"),
        ("-fp16", "Check its dashes"),
        ("--fp16 --lr 1", "a word of its own"),
    ],
)
def test_a_mangled_flag_is_not_taken_for_a_value(capsys, word, message):
    code, found = check(capsys, "slime", [*JOB, "--balance-data", word])
    assert (code, message in found["error"]) == (2, True)
