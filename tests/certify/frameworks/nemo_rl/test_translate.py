"""What a run takes from a recipe, and what it says of the rest."""

import re

import pytest

from certify.config.tree import read_file
from certify.core.errors import UsageError
from certify.core.maps import leaves
from certify.frameworks.common import training
from certify.frameworks.nemo_rl import megatron
from certify.loading import load_config, resolve
from tests.certify.frameworks.nemo_rl.samples import (
    BASE,
    DEDICATED,
    GENERATION,
    ON_VLLM,
    OUR_KERNELS,
    TRAINING,
    VLLM,
    ZERO,
    child,
)


def config(*overrides):
    return load_config(str(BASE), overrides)


def account(*overrides):
    """Everything that a run would do, say or refuse, but for the echo of the overrides."""
    resolved = resolve(str(BASE), overrides)
    notes = [note for note in resolved.notes if not note.startswith("recipe: policy.")]
    return resolved.config, notes, [(it.kind, it.setting.key) for it in resolved.findings]


def test_generation_is_a_shallow_merge_over_training():
    found = config(
        ZERO,
        DEDICATED,
        f"{GENERATION}.expert_model_parallel_size=2",
        f"{GENERATION}.env_vars.ONLY_HERE=010",
    )
    assert (found.generation.layout.ep, found.training.layout.ep) == (2, 8)
    assert found.generation.environment == {"ONLY_HERE": "010"}
    assert found.training.environment == {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
    assert (found.generation.stack, found.training.stack) == ("native", "native")
    assert found.generation.options["moe_permute_fusion"] is False
    assert found.generation.options["enable_chunked_prefill"] is False


def test_colocated_generation_has_a_model_of_its_own_only_in_another_layout():
    own = f"{GENERATION}.moe_permute_fusion=false"
    assert config(own).generation.options["moe_permute_fusion"] is True
    resharded = config(own, f"{GENERATION}.expert_model_parallel_size=2")
    assert resharded.generation.options["moe_permute_fusion"] is False
    assert resharded.placement == "colocated"
    assert resharded.generation.layout.ranks == resharded.training.layout.ranks == 8


def test_vllm_takes_its_layout_arguments_and_switch():
    generation = config(
        ON_VLLM,
        f"{VLLM}.env_vars.VLLM_BATCH_INVARIANT=1",
        "policy.generation.vllm_kwargs.moe_backend=triton",
        "policy.generation.top_k=-1",
    ).generation
    assert (generation.engine, generation.stack) == ("vllm", "native")
    assert (generation.layout.tp, generation.layout.etp) == (4, 4)
    assert generation.options["moe_backend"] == "triton"
    assert generation.options["logprobs_mode"] == "processed_logprobs"


def test_megatrons_own_sampler_is_asked_for_processed_logprobs():
    found = config("policy.generation.temperature=0.7")
    assert found.generation.options["logprobs_mode"] == "processed_logprobs"


def test_a_precision_file_is_found_from_the_repositorys_root(tmp_path, monkeypatch):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples" / "experts.yaml").touch()
    recipe = child(tmp_path, name="examples/configs/recipe.yaml")
    monkeypatch.chdir(recipe.parent)
    overrides = [
        f"{TRAINING}.te_precision_config_file=examples/experts.yaml",
        f"{TRAINING}.first_last_layers_bf16=true",
        f"{TRAINING}.num_layers_at_end_in_bf16=3",
    ]
    precision = load_config(recipe.name, overrides).precision
    assert precision.recipe == "../experts.yaml"
    assert (precision.first_layers_bf16, precision.last_layers_bf16) == (1, 3)


NUMERICS = [
    "policy.precision=float16",
    "policy.logprob_batch_size=1",
    "policy.make_sequence_length_divisible_by=64",
    "policy.sequence_packing.enabled=true",
    "policy.sequence_packing.enable=true",
    "policy.dynamic_batching.enabled=true",
    "policy.router_replay.enabled=true",
    "policy.hf_config_overrides.rope_theta=5",
    "policy.quant_cfg=nvfp4",
    "policy.generation.temperature=0.5",
    "policy.generation.top_p=0.5",
    "policy.generation.top_k=5",
    "policy.generation.min_p=0.1",
    "policy.generation.real_quant=true",
    *(f"{TRAINING}.{name}=2" for name in (*training.MEGATRON_LAYOUT, "context_parallel_size")),
    *(f"{TRAINING}.{name}=other" for name in (*training.MEGATRON_KERNELS, *megatron.MODEL)),
    f"{TRAINING}.moe_router_dtype=fp64",
    f"{TRAINING}.moe_router_dtype=null",
    f"{TRAINING}.pipeline_dtype=float32",
    f"{TRAINING}.fp8_cfg.enabled=true",
    f"{TRAINING}.fp4_cfg.enabled=true",
    f"{TRAINING}.fp32_lm_head=true",
    f"{TRAINING}.peft.enabled=true",
    f"{TRAINING}.env_vars.NVTE_FUSED_ATTN=0",
    f"{TRAINING}.model_overrides.layernorm_epsilon=1e-3",
    f"{TRAINING}.te_precision_config_file=experts.yaml",
    f"{TRAINING}.use_fused_linear_logprobs=true",
    f"{TRAINING}.a_fusion_of_next_year=false",
    f"{GENERATION}.moe_router_dtype=fp64",
    f"{GENERATION}.fp8_cfg.enabled=true",
    f"{GENERATION}.inference_grouped_gemm_backend=torch",
    f"{GENERATION}.mamba_inference_ssm_states_dtype=bfloat16",
    f"{GENERATION}.mamba_inference_conv_states_dtype=float16",
    f"{GENERATION}.num_speculative_tokens=2",
    f"{GENERATION}.env_vars.CUBLAS_WORKSPACE_CONFIG=:0:0",
    f"{VLLM}.precision=fp8",
    f"{VLLM}.precision=float16",
    f"{VLLM}.kv_cache_dtype=fp8",
    f"{VLLM}.enforce_eager=false",
    f"{VLLM}.fp32_lm_head=true",
    "policy.generation.vllm_kwargs.compilation_config.backend=eager",
]


@pytest.mark.parametrize("setting", [[], [DEDICATED], [ON_VLLM], [ON_VLLM, *OUR_KERNELS]])
def test_no_key_that_affects_numerics_is_dropped(setting):
    before = account(*setting)
    assert [it for it in NUMERICS if account(*setting, it) == before] == []


def test_keys_with_no_bearing_on_a_logprob_change_nothing():
    inert = [
        f"{TRAINING}.optimizer.lr=${{nothing}}",
        f"{TRAINING}.activation_checkpointing=true",
        f"{TRAINING}.fp4_cfg={{enabled: false, fp4_recipe: nvfp4}}",
        f"{GENERATION}.fp8_cfg={{enabled: false}}",
        "policy.train_global_batch_size=8",
    ]
    assert account(*inert) == account()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{TRAINING}.moe_router_dtyp=fp64"], "Did you mean moe_router_dtype"),
        ([DEDICATED, f"{GENERATION}.moe_router_dtype=fp64"], "a different router on each side"),
        ([ZERO, "policy.generation.temperature=0.7"], "mean different things"),
        ([ZERO, "policy.sequence_packing.enabled=true"], "packed sequences"),
        (["policy.generation.backend=sglang"], "generates with vllm"),
        (["policy.generation.backend=Megatron"], "Did you mean megatron"),
    ],
)
def test_a_run_refuses_what_it_would_not_reproduce(overrides, message):
    with pytest.raises(UsageError, match=message):
        config(*overrides)


def test_a_secret_stays_out_of_the_config_and_the_notes():
    secrets = [f"{it}.env_vars.HF_TOKEN=hunter2" for it in (TRAINING, GENERATION)]
    resolved = resolve(str(BASE), [*secrets, DEDICATED])
    assert "hunter2" not in f"{resolved.config} {resolved.notes}"
    assert any("HF_TOKEN from the shell" in note for note in resolved.notes)


@pytest.mark.parametrize("setting", [[], [ON_VLLM]])
def test_a_value_of_the_wrong_kind_never_crashes(setting):
    tree, _ = read_file(BASE)
    written = {key[:end] for key, _ in leaves(tree) for end in range(1, len(key) + 1)}
    refused = 0
    for index, key in enumerate(sorted(written)):
        for value in ("[1]", "{a: 1}", "-1", "text", "null")[index % 2 :: 2]:
            try:
                resolve(str(BASE), [*setting, f"{'.'.join(key)}={value}"])
            except UsageError:
                refused += 1
    assert refused > 20


DTENSOR = "policy.dtensor_cfg"
ON_FSDP = [ON_VLLM, f"{TRAINING}.enabled=false", f"{DTENSOR}.enabled=true"]


def test_dtensor_runs_on_fsdp_with_its_layout_and_adapters():
    sizes = [f"{DTENSOR}.{name}_parallel_size=2" for name in ("tensor", "context")]
    lora = f"{DTENSOR}.lora_cfg={{enabled:true,dim:4,target_modules:['*.0.*.q_proj',o_proj]}}"
    found = config(*ON_FSDP, *sizes, lora, *OUR_KERNELS)
    training = found.training
    assert (training.engine, training.layout.tp, training.layout.cp) == ("fsdp", 2, 2)
    names = [f"model.layers.{it}_proj" for it in ("0.attn.q", "1.attn.q", "1.attn.o")]
    assert [bool(re.fullmatch(found.lora.targets, it)) for it in names] == [True, False, True]
    stock, notes, _ = account(*ON_FSDP, *sizes, lora)
    assert stock.training.layout.ranks == 1
    assert any("on one rank" in note and "context_parallel_size=2" in note for note in notes)


def test_megatron_keeps_its_context_parallelism_and_names_its_adapters():
    found, notes, findings = account(
        f"{TRAINING}.context_parallel_size=2", f"{TRAINING}.peft.enabled=true", *OUR_KERNELS
    )
    assert (found.training.layout.cp, found.lora) == (2, None)
    assert found.generation.layout.ranks == found.training.layout.ranks
    assert findings == [("caution", f"{TRAINING}.peft.enabled")]
    assert any("without adapters" in note for note in notes)


def test_the_jobs_own_arguments_are_no_departure():
    arguments = ["examples/run_grpo.py", "--config", str(BASE), "policy.generation.top_p=0.5"]
    resolved = resolve(None, (), "nemo-rl", arguments)
    assert resolved.config.sampling.top_p == 0.5
    assert not any("top_p" in note for note in resolved.notes)


def test_the_jobs_switch_is_read_and_its_limits_are_named():
    switch = [
        f"{VLLM}.env_vars.CERTIFY_VLLM_INVARIANT=1",
        "policy.worker_extension_cls_fqn=my.Worker",
    ]
    job = [ON_VLLM, *switch, "policy.generation.top_p=0.9", "training.stack=invariant"]
    resolved = resolve(str(BASE), job)
    assert (resolved.config.generation.stack, resolved.config.generation.environment) == (
        "invariant",
        {},
    )
    findings = [(it.kind, it.setting.key) for it in (*resolved.findings, *resolved.own_rules())]
    assert findings == [
        ("caution", "policy.worker_extension_cls_fqn"),
        ("caution", "policy.generation.top_p"),
    ]
