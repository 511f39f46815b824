"""TRL's flat YAML and its flags."""

import pytest

from certify.loading import resolve
from harnesses.limits.declared import declared_fields
from tests.certify.frameworks.launch import account, check, failing, fix_of, refusals
from tests.certify.frameworks.nemo_rl.samples import OUR_KERNELS, model_folder

JOB = ["--model_name_or_path", "tiny-dense", "--use_vllm", "--learning-rate", "1e-6"]
FILE = """\
model_name_or_path: tiny-dense
chat_template: "${not_a_reference}"
use_vllm: true
do_eval: false
temperature: 0.7
top_k: 0
do_eval: false
env: {HF_TOKEN: hunter2, NCCL_ALGO: Ring}
model: {layers: 1}
"""


def test_a_file_is_recognised_and_flags_win_over_it(tmp_path):
    (path := tmp_path / "grpo.yaml").write_text(FILE)
    flags = ["--temperature=0.6", "--use_peft", "--lora_target_modules", "all-linear"]
    launched = resolve(None, (), "trl", ["trl", "grpo", "--config", str(path), *flags])
    for resolved in resolve(str(path), (), None, flags), launched:
        config = resolved.config
        assert (config.generation.engine, config.training.engine) == ("vllm", "transformers")
        assert (config.sampling.temperature, config.sampling.top_k) == (0.6, None)
        assert (config.lora.targets, config.model.layers) == ("all-linear", 1)
        assert config.training.environment == {"NCCL_ALGO": "Ring"}
        assert "hunter2" not in f"{config} {resolved.notes}"


def test_the_fix_for_stock_kernels_is_the_import(capsys):
    code, found = check(capsys, "trl", JOB)
    assert (code, found["unsupported"]) == (1, [])
    assert "from harnesses.frameworks.trl import GRPOTrainer" in found["reasons"][0]["fix"]
    assert check(capsys, "trl", JOB, *OUR_KERNELS)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["--use_peft", "True"], "lora_dropout"),
        (["--no_use_vllm"], "use_vllm"),
        (["--vllm_mode", "server"], "vllm_mode"),
        (["--repetition_penalty", "1.1"], "repetition_penalty"),
        (["--min_p", "0.1"], "min_p"),
        (
            ["--top_k=5", "--no_vllm_importance_sampling_correction"],
            "vllm_importance_sampling_correction",
        ),
        (["--bf16", "false"], "bf16"),
        (["--load_in_4bit"], "load_in_4bit"),
    ],
)
def test_each_fix_is_in_trls_keys_and_works(capsys, arguments, key):
    code, found = check(capsys, "trl", [*JOB, *arguments], *OUR_KERNELS)
    assert (code, key in failing(found)) == (1, True)
    assert check(capsys, "trl", [*JOB, *arguments], *OUR_KERNELS, fix_of(found, key))[0] == 0


def test_a_float16_checkpoint_makes_vllm_differ_from_the_default_autocast(tmp_path, capsys):
    model = model_folder(tmp_path, dtype="float16", torch_dtype="float16")
    assert "bf16" in failing(check(capsys, "trl", JOB, *OUR_KERNELS, *model)[1])
    assert check(capsys, "trl", [*JOB, "--fp16"], *OUR_KERNELS, *model)[0] == 0


def test_several_processes_train_on_fsdp_with_accelerates_layout(tmp_path):
    for name, expected in {"zero3": [("reason", "distributed_type")], "fsdp2": []}.items():
        config, _, findings = account("trl", [*JOB, "--accelerate_config", name])
        assert (config.training.engine, findings) == ("fsdp", expected)
    (path := tmp_path / "launcher.yaml").write_text(
        "num_processes: 4\nparallelism_config: {parallelism_config_cp_size: 2}\n"
    )
    command = ["accelerate", "launch", "--config_file", str(path), "train.py", *JOB]
    training = account("trl", command, *OUR_KERNELS)[0].training
    assert (training.engine, training.layout.cp) == ("fsdp", 2)


def test_no_key_that_affects_numerics_is_dropped_and_no_value_crashes():
    changes = [
        "--attn_implementation=eager",
        "--cast_lm_head_to_fp32=true",
        "--dtype=bfloat16",
        "--fp16=true",
        "--min_p=0.1",
        "--model_revision=v2",
        '--model_init_kwargs={"rope_theta": 5}',
        '--generation_kwargs={"presence_penalty": 1}',
        "--neftune_noise_alpha=5",
        "--tf32=true",
        "--top_p=0.9",
        "--torch_compile=true",
        "--use_liger_kernel=true",
        "--use_dora=true",
        "--use_rslora=true",
        "--lora_r=2",
        "--vllm_model_impl=transformers",
        "--vllm_structured_outputs_regex=a+",
        "--vllm_tensor_parallel_size=2",
        "--a_fusion_of_next_year=false",
    ]
    before = account("trl", job := [*JOB, "--use_peft"])
    assert [it for it in changes if account("trl", [*job, it]) == before] == []
    names = [it.partition("=")[0] for it in (*changes, "--parallelism_config", "--env")]
    wrong = ([*job, name, *it] for name in names for it in (["1", "2"], ['{"a": 1}'], ["x"], []))
    assert refusals("trl", wrong) > 20


def test_every_field_of_the_installed_trl_is_known():
    fields = [
        declared_fields(*it)
        for it in (
            ("trl.trainer.grpo_config", "GRPOConfig"),
            ("trl.trainer.model_config", "ModelConfig"),
            ("trl.scripts.utils", "ScriptArguments"),
            ("transformers.training_args", "TrainingArguments"),
        )
    ]
    if not all(fields):
        pytest.skip("TRL is not installed")
    sections = {"generation_kwargs", "model_init_kwargs", "parallelism_config"}
    read = {*sections, "model_name_or_path", "temperature", "top_p"}
    flags = [f"--{name}=0" for name in frozenset().union(*fields) - read if name[0] != "_"]
    for engine in "--use_vllm", "--no_use_vllm":
        sizes = ["--vllm_tensor_parallel_size=1", "--max_completion_length=8", "--bf16"]
        resolved = resolve(None, (), "trl", [*JOB, *flags, *sizes, engine])
        assert [it.setting.key for it in resolved.findings if "not know" in it.problem] == []
