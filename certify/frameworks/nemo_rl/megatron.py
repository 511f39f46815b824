"""`policy.megatron_cfg`, and generation's `mcore_generation_config` on top of it."""

import os
from dataclasses import replace
from pathlib import Path

from certify.core.resolved import ARITHMETIC, Setting
from certify.core.schema import Role
from certify.core.wording import shown
from certify.frameworks.common.draft import BATCHED, SIZED, Draft, is_off
from certify.frameworks.common.recipe import KeyReader
from certify.frameworks.common.training import (
    MEGATRON_INERT,
    MEGATRON_KERNELS,
    MEGATRON_LAYOUT,
    megatron_adapters,
    megatron_layout,
)
from certify.frameworks.nemo_rl import sources

BIAS = "moe_router_enable_expert_bias"
MODEL = (
    BIAS,
    "fp32_residual_connection",
    "moe_router_group_topk",
    "moe_router_num_groups",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
)
# Memory, logging, and whatever acts only in the backward pass or the update.
INERT = (
    *MEGATRON_INERT,
    "activation_checkpointing",
    "checkpoint",
    "clear_memory_caches_before_refit",
    "converter_type",
    "cuda_graph_modules",
    "cuda_graph_warmup_steps",
    "distributed_data_parallel_config",
    "empty_unused_memory_level",
    "enabled",
    "force_reconvert_from_hf",
    "freeze_*",
    "fused_linear_logprobs_chunk_size",
    "optimizer",
    "radio_*",
    "scheduler",
    "train_iters",
    "use_gloo_process_groups",
    "vision_*",
)
# The inference engine's own keys apply even where the model is shared.
ENGINE = (
    "async_sched_mode",
    "block_size_tokens",
    "cuda_graph_impl",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "materialize_only_last_token_logits",
    "max_requests",
    "max_tokens",
    "prefix_caching_eviction_policy",
    "prefix_caching_mamba_gb",
)
GRAPHS = (
    "cuda_graph_max_tokens",
    "cuda_graph_sizing_distribution",
    "inference_cuda_graph_scope",
    "num_cuda_graphs",
    "use_cuda_graphs_for_non_decode_steps",
)
ENGINE_INERT = (
    "async_engine",
    "expose_http_server",
    "http_*",
    "kv_cache_management_mode",
    "logging_step_interval",
    "parsers",
    "refit_*",
    "static_kv_memory_pointers",
)
# What zero_train_gen_mismatch sets, whatever the recipe says.
ZERO_MODEL = {
    "batch_invariant_mode": True,
    "batch_invariant_backend": "te_native",
    "attention_backend": "flash",
    "moe_permute_fusion": False,
}
ZERO_ENGINE = {"logprobs_mode": "raw_logprobs", "enable_chunked_prefill": False}
# Megatron's defaults, where a config's `native` would have better ones than the recipe's job.
NATIVE_DEFAULTS = {
    "batch_invariant_peer_tp_size": None,
    "bias_activation_fusion": False,
    "transformer_impl": "transformer_engine",
    "use_fused_weighted_squared_relu": False,
}
# The keys that `_model` reads, beside MEGATRON_LAYOUT, MEGATRON_KERNELS and MODEL.
MODEL_SIDE = (
    "batch_invariant_mode",
    "env_vars",
    "first_last_layers_bf16",
    "fp8_cfg",
    "model_overrides",
    "moe_router_dtype",
    "num_layers_at_end_in_bf16",
    "num_layers_at_start_in_bf16",
    "sequence_parallel",
    "te_precision_config_file",
)


def megatron_training(draft: Draft, section: KeyReader) -> None:
    draft.put("training.engine", replace(section.take("enabled"), value="megatron"))
    _force(section, section, ZERO_MODEL)
    if (zero := section.flag("zero_train_gen_mismatch")).value:
        problem = "Only pull request 3208 reads this key. NeMo RL's main branch ignores it."
        fix = "Run the job on that pull request: on main, its kernels stay stock."
        draft.add("caution", zero, problem, fix, sources.ZERO_KL)
        draft.notes.append("zero_train_gen_mismatch acts as in pull request 3208; main ignores it")
    _model(draft, "training", section)
    fused = section.flag("use_fused_linear_logprobs")
    draft.settings["training.fused_linear_logprobs"] = fused
    draft.require_off(fused, "NeMo RL's fused logprobs")
    if (peft := draft.switch(section.inner("peft"))).value:
        megatron_adapters(draft, peft)
        if draft.final("training.stack") == "native":
            problem = "Training adds the adapters' output, and generation has merged weights."
            draft.add("reason", peft, problem, draft.recipe.fix(peft.key, False), ARITHMETIC)
    draft.require_off(section.take("fp32_lm_head"), "an output layer in float32")
    draft.stand_in(BATCHED, section.given(["defer_fp32_logits"]))
    draft.settings["training.defer_fp32_logits"] = section.take("defer_fp32_logits")
    if (graphs := section.take("cuda_graph_impl", "none")).value != "none":
        draft.unsupported(graphs, "CUDA graphs in training", "none")
    pipeline, dtype = section.take("pipeline_dtype"), draft.settings["training.dtype"]
    if pipeline.value not in (None, dtype.value):
        draft.unsupported(pipeline, "a pipeline in another dtype than the model's", dtype.value)
    section.skip(INERT)
    draft.finish(section)


def megatron_generation(
    draft: Draft, own: KeyReader, training: KeyReader, colocated: Setting
) -> None:
    _force(own, training, ZERO_ENGINE)
    forced = {name: it for name, it in training.forced.items() if name not in own.keys}
    merged = KeyReader(own.recipe, own.home, training.keys | own.keys, forced)
    # Generation's context parallelism is always 1.
    shared = colocated.value and training.take("context_parallel_size", 1).value == 1
    shared = shared and all(
        merged.take(name).value == training.take(name).value
        for name in (*MEGATRON_LAYOUT, "transformer_impl")
    )
    draft.settings["generation.shares_model"] = replace(colocated, value=bool(shared))
    host = training if colocated.value else None
    _model(draft, "generation", training if shared else merged, host)
    for name in sorted(own.keys.keys() & {*MEGATRON_KERNELS, *MODEL, *MODEL_SIDE}):
        hosted = shared or (colocated.value and name == "env_vars")
        _own_key(draft, name, own, training, hosted)
    own.skip([*MEGATRON_LAYOUT, *INERT])
    _engine(draft, own)
    draft.finish(own)


def _force(section: KeyReader, training: KeyReader, values: dict[str, object]) -> None:
    if (zero := training.flag("zero_train_gen_mismatch")).value:
        place = f"{zero.place}, by zero_train_gen_mismatch"
        section.forced = {name: Setting(value, zero.key, place) for name, value in values.items()}


def _own_key(draft: Draft, name: str, own: KeyReader, training: KeyReader, hosted: bool) -> None:
    """A model's key that generation sets too. If it is `hosted`, training's value applies."""
    setting, theirs = own.written(name), training.written(name).value
    ours = setting.value
    if name == "env_vars":  # A value may be a secret.
        setting = replace(setting, value=[*own.inner(name).keys])
    else:
        ours, theirs = own.take(name).value, training.take(name).value
    if ours == theirs or (is_off(ours) and is_off(theirs)):
        return
    if hosted:
        kept = "their own" if name == "env_vars" else shown(theirs)
        why = f"Colocated generation runs on training's model and processes, which keep {kept}."
        fix = f"Set {training.home}.{name} instead, or policy.generation.colocated.enabled=false."
        draft.ignored(setting, why, fix, sources.GENERATION)
    elif isinstance(theirs, dict) and (lost := theirs.keys() - own.inner(name).keys.keys()):
        why = f"It replaces training's whole map, so generation loses {', '.join(sorted(lost))}."
        draft.ignored(setting, why, "Repeat those keys here.", sources.GENERATION)


def _model(draft: Draft, role: Role, section: KeyReader, host: KeyReader | None = None) -> None:
    """`host` owns the processes, where that is not `section`."""
    invariant = section.flag("batch_invariant_mode")
    draft.put(f"{role}.stack", replace(invariant, value="native" if invariant.value else "stock"))
    megatron_layout(draft, role, section, section.flag("sequence_parallel"), etp=1)
    kernels = section.given(MEGATRON_KERNELS)
    if draft.final(f"{role}.stack") == "native":
        silent = {name: it for name, it in NATIVE_DEFAULTS.items() if name not in kernels}
        kernels |= {name: section.take(name, it) for name, it in silent.items()}
    draft.options(role, kernels, kernels=True)
    overrides = section.inner("model_overrides")
    model = section.given(MODEL)
    if (
        (bias := model.get(BIAS))
        and bias.value is True
        and draft.final(f"{role}.stack") == "invariant"
    ):
        draft.stand_in(
            "the router of the model's config.json stands in for", {BIAS: model.pop(BIAS)}
        )
    draft.options(role, model | overrides.given(overrides.keys))
    draft.environment(role, (host or section).inner("env_vars"))
    _precision(draft, role, section)


def _precision(draft: Draft, role: Role, section: KeyReader) -> None:
    fp8 = section.inner("fp8_cfg")
    enabled, file = draft.switch(fp8), section.take("te_precision_config_file")
    draft.require_off(enabled, "FP8 for the whole model, only a te_precision_config_file")
    quantised = bool(enabled.value or file.value)
    exempt = section.flag("first_last_layers_bf16").value and quantised
    found = {
        "router": section.take("moe_router_dtype"),
        "fp8": replace(
            enabled, value=fp8.take("fp8_recipe", True).value if enabled.value else None
        ),
        "recipe": replace(file, value=file.value and _rooted(file.value, section.recipe.files[0])),
    }
    for name, end in ("first", "start"), ("last", "end"):
        count = section.take(f"num_layers_at_{end}_in_bf16", 1)
        found[f"{name}_layers_bf16"] = count if exempt else Setting(0, count.key)
    draft.settings |= {f"{role}.{name}": setting for name, setting in found.items()}


def _rooted(name: object, recipe: Path) -> str:
    """NeMo RL runs from its repository's root, which is some folder above the recipe."""
    for folder in Path(os.path.abspath(recipe)).parents:
        if os.path.isfile(folder / str(name)):
            return os.path.relpath(folder / str(name))
    return str(name)


def _engine(draft: Draft, section: KeyReader) -> None:
    options, graphs = section.given(ENGINE), section.given(GRAPHS)
    eager = section.take("cuda_graph_impl").value == "none"
    draft.options("generation", options if eager else options | graphs)
    # NeMo RL asks for processed logprobs, though Megatron's own default is raw.
    mode = section.take("logprobs_mode", "processed_logprobs")
    draft.settings["generation.logprobs_mode"] = mode
    draft.stand_in(SIZED, section.given(["buffer_size_gb", "max_model_len"]))
    draft.require_off(section.take("num_speculative_tokens"), "speculative decoding")
    if (state := section.take("mamba_inference_ssm_states_dtype")).value is not None:
        draft.settings["generation.mamba_state"] = state
        if state.value != "float32":
            draft.unsupported(state, "a Mamba state in another dtype than float32", "float32")
    if (context := section.take("context_parallel_size", 1)).value != 1:
        why = "Generation never uses context parallelism."
        draft.ignored(context, why, "Remove it.", sources.GENERATION)
    section.skip(ENGINE_INERT)
