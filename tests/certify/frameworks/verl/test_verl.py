"""verl's overrides and files."""

import json

import pytest

from certify.loading import resolve
from tests.certify.frameworks.launch import account, check, failing, fix_of, refusals
from tests.end_to_end.command import certify

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{it}" for it in ("model", "actor", "rollout"))
MCORE = f"{ACTOR}.megatron"
HOOK = f"{MODEL}.external_lib=harnesses.frameworks.verl"
JOB = [
    "algorithm.adv_estimator=grpo",
    "data.train_files=[${oc.env:NOBODY_SETS_THIS}/a.parquet,'b c']",
    "data.max_response_length=4096",
    f"{MODEL}.path=tiny-dense",
    f"{ACTOR}.strategy=fsdp2",
    f"{ACTOR}.optim.lr=3e-6",
    f"{ACTOR}.use_dynamic_bsz=True",
    f"{ROLLOUT}.name=vllm",
    f"{ROLLOUT}.n=6",
    "actor_rollout_ref.ref.fsdp_config.param_offload=True",
    'trainer.logger=["console"]',
]


def test_the_fix_for_stock_kernels_is_verls_own_override(capsys):
    code, found = check(capsys, "verl", JOB)
    assert (code, found["unsupported"], fix_of(found, "generation.stack")) == (1, [], HOOK)
    code, found = check(capsys, "verl", [*JOB, HOOK])
    sides = [found["config"][role] for role in ("generation", "training")]
    assert (code, [(it["engine"], it["stack"]) for it in sides]) == (
        0,
        [("vllm", "invariant"), ("fsdp", "invariant")],
    )
    assert sides[0]["layout"]["tp"] == 2  # verl's default.


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ([f"{MODEL}.lora_rank=4"], f"{MODEL}.lora.merge"),
        ([f"{MODEL}.lora.rank=4", f"{MODEL}.lora.merge=true"], f"{MODEL}.lora.rank"),
        (
            [f"{MODEL}.lora_rank=4", f"{MODEL}.lora.merge=true", f"{ACTOR}.strategy=fsdp"],
            f"{ACTOR}.strategy",
        ),
        ([f"{MODEL}.use_fused_kernels=True"], f"{MODEL}.use_fused_kernels"),
        ([f"{ROLLOUT}.top_p=0.9"], f"{ROLLOUT}.top_p"),
        ([f"{MODEL}.use_liger=True"], f"{MODEL}.use_liger"),
        ([f"{ROLLOUT}.dtype=float16"], f"{ROLLOUT}.dtype"),
        ([f"{ROLLOUT}.calculate_log_probs=False"], f"{ROLLOUT}.calculate_log_probs"),
        (
            [f"{ROLLOUT}.logprobs_mode=raw_logprobs", f"{ROLLOUT}.temperature=0.6"],
            f"{ROLLOUT}.logprobs_mode",
        ),
        (["trainer.v1.trainer_mode=colocate_async"], "trainer.v1.trainer_mode"),
        (["model_engine=megatron"], "model_engine"),
    ],
)
def test_each_fix_is_in_verls_keys_and_works(capsys, arguments, key):
    code, found = check(capsys, "verl", [*JOB, HOOK, *arguments])
    assert (code, key in failing(found)) == (1, True)
    assert check(capsys, "verl", [*JOB, HOOK, *arguments, fix_of(found, key)])[0] == 0


def test_a_run_that_would_pass_where_the_job_does_not_is_refused(capsys):
    unmerged = [*JOB, f"{MODEL}.lora_rank=4"]
    assert check(capsys, "verl", unmerged)[1]["unsupported"] == []
    [refusal] = check(capsys, "verl", [*unmerged, HOOK])[1]["unsupported"]
    assert refusal["key"] == f"{MODEL}.lora.merge"


@pytest.mark.parametrize(
    "key", ["full_determinism=true", "engine_kwargs.vllm.attention_backend=FLASH_ATTN"]
)
def test_what_the_jobs_plugin_would_refuse_is_refused(capsys, key):
    [refusal] = check(capsys, "verl", [*JOB, HOOK, f"+{ROLLOUT}.{key}"])[1]["unsupported"]
    assert refusal["key"] == f"{ROLLOUT}.{key.partition('=')[0]}"


def test_ulysses_lora_and_megatrons_layout_are_honoured():
    lora = [f"{MODEL}.{it}" for it in ("lora_rank=4", "target_modules=[q_proj,o_proj]")]
    config = account("verl", [*JOB, HOOK, *lora, f"{ACTOR}.ulysses_sequence_parallel_size=2"])[0]
    assert config.training.layout.cp == 2
    assert dict(config.lora) == {"rank": 4, "alpha": 16, "targets": ["q_proj", "o_proj"]}
    sizes = [f"{MCORE}.{it}_parallel_size=2" for it in ("tensor_model", "context")]
    changes = (
        f"+{MCORE}.override_transformer_config={{moe_router_dtype:fp64,moe_grouped_gemm:true}}"
    )
    arguments = [*JOB, "model_engine=megatron", f"{MODEL}.path=tiny-moe", *sizes, changes]
    config = account("verl", arguments)[0]
    layout = config.training.layout
    assert (layout.tp, layout.etp, layout.cp, layout.sequence_parallel) == (2, 2, 2, True)
    assert (config.precision.router, config.training.options) == (
        "fp64",
        {"moe_grouped_gemm": True},
    )


NUMERICS = {
    "dp": [
        f"{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp16",
        f"{ACTOR}.fsdp_config.mixed_precision.buffer_dtype=bf16",
        f"{ACTOR}.fsdp_config.dtype=float16",
        f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2",
        f"{ACTOR}.fsdp_config.qat.enable=true",
        f"{MCORE}.tensor_model_parallel_size=2",
        f"{MODEL}.override_config.attn_implementation=eager",
        f"{MODEL}.lora_adapter_path=adapters",
    ],
    "megatron": [
        f"{MCORE}.dtype=float16",
        f"{MCORE}.virtual_pipeline_model_parallel_size=2",
        f"{MCORE}.dynamic_context_parallel=true",
        f"{MCORE}.router_replay.mode=R3",
        f"{MCORE}.override_transformer_config.fp8=e4m3",
        f"{MCORE}.override_transformer_config.apply_rope_fusion=true",
        f"{MCORE}.override_transformer_config.layernorm_epsilon=0.1",
        f"{MCORE}.override_mcore_model_config.rotary_base=5",
        f"{MODEL}.lora.rank=8",
    ],
}
OF_BOTH = [
    f"{MODEL}.external_lib=mine",
    f"{MODEL}.hf_config_path=other",
    f"{MODEL}.override_config.rope_theta=5",
    f"{MODEL}.use_fused_kernels=true",
    f"{MODEL}.mtp={{enable:true,enable_rollout:true}}",
    f"{ACTOR}.a_fusion_of_next_year=false",
    f"{ROLLOUT}.top_k=5",
    f"{ROLLOUT}.quantization=fp8",
    f"{ROLLOUT}.repetition_penalty=1.1",
    f"{ROLLOUT}.full_determinism=true",
    f"{ROLLOUT}.enforce_eager=true",
    f"{ROLLOUT}.data_parallel_size=2",
    f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype=fp8",
    f"{ROLLOUT}.engine_kwargs.sglang.attention_backend=fa3",
    "ray_kwargs.ray_init.runtime_env.env_vars.VLLM_BATCH_INVARIANT=1",
    "ray_kwargs.ray_init.runtime_env.env_vars.NVTE_FUSED_ATTN=0",
    "+actor_rollout_reff.rollout.top_k=5",
]


@pytest.mark.parametrize("engine", NUMERICS)
def test_no_key_that_affects_numerics_is_dropped_and_no_value_crashes(engine):
    job, changes = [*JOB, f"model_engine={engine}"], [*NUMERICS[engine], *OF_BOTH]
    before = account("verl", job)
    assert [it for it in changes if account("verl", [*job, it]) == before] == []
    assert account("verl", [*job, f"{ACTOR}.kl_loss_coef=1", "critic.model.path=x"]) == before
    names = [it.partition("=")[0] for it in (*job, *changes)]
    wrong = ([*job, f"{name}={value}"] for name in names for value in ("[1]", "{a:1}", "x"))
    assert refusals("verl", wrong) > 10


def test_a_file_is_recognised_and_composed_as_hydra_does(tmp_path):
    (tmp_path / "rollout").mkdir()
    (tmp_path / "rollout/megatron_fast.yaml").write_text(
        "name: vllm\ntemperature: ${oc.select:data.heat,0.5}\ntop_p: ${oc.select:data.absent,1}\n"
    )
    (job := tmp_path / "job.yaml").write_text(
        "defaults:\n- ppo_trainer\n- override model_engine: megatron\n"
        "- rollout@actor_rollout_ref.rollout: ${model_engine}_fast\n- _self_\n"
        "data: {heat: 0.7}\nactor_rollout_ref: {model: {path: tiny-dense}}\nsuite: standard\n"
    )
    named = resolve(None, (), "verl", [f"--config-path={tmp_path}", "--config-name", "job"])
    for resolved in resolve(str(job)), named:
        config = resolved.config
        assert (config.training.engine, config.sampling.temperature) == ("megatron", 0.7)
        assert (config.suite, resolved.findings) == ("standard", [])
        assert resolved.get("sampling.temperature").place.endswith("fast.yaml, line 2")


def test_the_command_may_come_first_and_tells_an_asynchronous_trainer(capsys):
    for module, code in ("trainer.main_ppo", 0), ("experimental.one_step_off_policy.main_ppo", 1):
        assert check(capsys, "verl", ["python3", "-m", f"verl.{module}", *JOB, HOOK])[0] == code


@pytest.mark.parametrize(
    ("arguments", "ours", "message"),
    [
        (JOB[:3], [], f"Set {MODEL}.path"),
        (JOB[:4], [], "to vllm or sglang"),
        ([*JOB, "actor_rolout_ref.rollout.n=2"], [], "Did you mean actor_rollout_ref"),
        (JOB, ["suit=full"], "Did you mean suite"),
        ([*JOB, "${ROLLOUT[@]}"], [], "as the shell expands them"),
        ([*JOB, "--config-name=absent"], [], "--cfg job"),
    ],
)
def test_bad_input_is_named(capsys, arguments, ours, message):
    code, found = check(capsys, "verl", arguments, *ours)
    assert (code, message in found["error"]) == (2, True)


@pytest.mark.slow
def test_a_job_with_the_switch_runs_on_fsdp_and_vllm(tmp_path):
    lora = [f"{MODEL}.lora_rank=4", f"{MODEL}.lora.merge=true"]
    theirs = [*JOB, HOOK, *lora, f"{ACTOR}.ulysses_sequence_parallel_size=2"]
    small = [f"{ROLLOUT}.tensor_model_parallel_size=1", "sampling.max_new_tokens=6"]
    done = certify(
        "run", *small, "--out", tmp_path / "run", "--json", "--framework=verl", "--", *theirs
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["verdict"], report["config"]["training"]["layout"]["cp"]) == ("CERTIFIED", 2)
    assert f"recipe: {ROLLOUT}.tensor_model_parallel_size is 1" in report["scope"]["substitutions"]
