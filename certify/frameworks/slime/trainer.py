"""slime's trainer: Megatron's own flags, or the FSDP back end of some versions."""

from dataclasses import replace

from certify.core.resolved import Setting
from certify.frameworks.common.draft import BATCHED, Draft
from certify.frameworks.common.recipe import KeyReader
from certify.frameworks.common.training import (
    EVEN_STAGES,
    MEGATRON_INERT,
    MEGATRON_KERNELS,
    fsdp_size,
    megatron_layout,
)

SLIME = "slime (August 2026), slime/utils/arguments.py"
MODULE = "harnesses.frameworks.slime"
OURS = f"what {MODULE} covers"
HOOKS = {
    "custom_megatron_init_path": f"{MODULE}.init",
    "custom_megatron_before_log_prob_hook_path": f"{MODULE}.before_log_prob",
    "custom_megatron_before_train_step_hook_path": f"{MODULE}.before_train_step",
}
# Flags that turn a setting off.
NEGATIONS = {
    "no_bias_dropout_fusion": "bias_dropout_fusion",
    "no_bias_gelu_fusion": "bias_activation_fusion",
    "no_bias_swiglu_fusion": "bias_activation_fusion",
    "no_masked_softmax_fusion": "masked_softmax_fusion",
    "no_persist_layer_norm": "persist_layer_norm",
    "no_rope_fusion": "apply_rope_fusion",
}
MODEL = {
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
    "fp32_residual_connection": "fp32_residual_connection",
}
STAGES = (
    "account_for_*_in_pipeline_split",
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "pipeline_model_parallel_layout",
)
BATCHING = (
    "*max_tokens_per_gpu",
    "allgather_cp",
    "data_pad_size_multiplier",
    "log_probs_chunk_size",
    "micro_batch_size",
    "qkv_format",
    "use_dynamic_batch_size",
)
REFUSED = {
    "custom_model_provider_path": "a model of the job's own",
    "megatron_config_path": "flags that a file overrides for each role",
    "moe_expert_capacity_factor": "experts that drop tokens",
    "spec": "a layer spec of the job's own",
}


def read_trainer(draft: Draft, flags: KeyReader) -> None:
    backend = flags.take("train_backend", "megatron")
    if backend.value not in ("fsdp", "megatron"):
        draft.unsupported(backend, "this trainer, only Megatron or FSDP", "megatron")
        backend = replace(backend, value="megatron")
    draft.put("training.engine", backend)
    draft.put("training.stack", _stack(draft, flags))
    flags.skip(["bf16"])  # slime sets it, unless --fp16 is given.
    half = flags.flag("fp16")
    draft.settings["training.dtype"] = replace(half, value="float16" if half.value else "bfloat16")
    if backend.value == "fsdp":
        fsdp_size(draft, "cp", flags.take("context_parallel_size", 1))
        draft.options("training", flags.given(["attn_implementation"]), kernels=True)
        flags.skip(["fsdp_*"])
    else:
        _megatron(draft, flags)
    for what, names in {
        BATCHED: flags.matching(BATCHING),
        "the weights of --hf-checkpoint stand in for": ["load", "ref_load"],
    }.items():
        draft.stand_in(what, {it.key: it for it in flags.given(names).values()})
    draft.put("router_replay", flags.flag("use_rollout_routing_replay"))
    draft.environment("training", flags.inner("train_env_vars"))


def _stack(draft: Draft, flags: KeyReader) -> Setting:
    hooks = {name: flags.take(name) for name in HOOKS}
    ours = [name for name, it in hooks.items() if it.value == HOOKS[name]]
    for name, setting in hooks.items():
        if name not in ours and ours:
            problem = "certify's kernels need all three hooks."
            draft.obstacle(setting, problem, draft.recipe.fix(setting.key, HOOKS[name]), OURS)
        elif name not in ours and setting.value:
            draft.stand_in("a run goes without", {setting.key: setting})
    native = flags.flag("batch_invariant_mode")
    if ours:
        for setting in native, flags.flag("allgather_cp"):
            if setting.value:
                draft.obstacle(
                    setting, f"{MODULE} does not cover it.", draft.recipe.fix(setting.key), OURS
                )
        return replace(hooks[ours[0]], value="invariant")
    return replace(native, value="native" if native.value else "stock")


def _megatron(draft: Draft, flags: KeyReader) -> None:
    megatron_layout(draft, "training", flags, flags.flag("sequence_parallel"))
    kernels = flags.given(MEGATRON_KERNELS)
    kernels |= {NEGATIONS[k]: replace(it, value=False) for k, it in flags.given(NEGATIONS).items()}
    draft.options("training", kernels, kernels=True)
    draft.options("training", {MODEL[name]: it for name, it in flags.given(MODEL).items()})
    draft.stand_in(EVEN_STAGES, {it.key: it for it in flags.given(flags.matching(STAGES)).values()})
    draft.settings["training.router"] = flags.take("moe_router_dtype")
    for name, setting in flags.given(REFUSED).items():
        draft.unsupported(setting, REFUSED[name])
    if (fp8 := flags.take("fp8_format")).value:
        draft.unsupported(fp8, "FP8 for the whole model")
        draft.settings["training.fp8"] = replace(
            fp8, value=flags.take("fp8_recipe", "delayed").value
        )
    for name in "attention_dropout", "hidden_dropout":
        if (dropout := flags.take(name, 0.1)).value:
            problem = "Scoring has no dropout, but the training step's logprobs do."
            draft.add("caution", dropout, problem, draft.recipe.fix(dropout.key, 0), SLIME)
    flags.skip([*MEGATRON_INERT, "fp8_*", "moe_token_drop_policy"])
