"""`policy.megatron_cfg`, and generation's `mcore_generation_config` on top of it."""

import os
from dataclasses import replace
from pathlib import Path

from certify.core.resolved import Setting
from certify.core.schema import Role
from certify.core.wording import shown
from certify.frameworks.nemo_rl import sources
from certify.frameworks.nemo_rl.draft import BATCHED, SIZED, Draft, is_off
from certify.frameworks.nemo_rl.recipe import KeyReader

LAYOUT = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "expert_model_parallel_size": "ep",
    "expert_tensor_parallel_size": "etp",
}
# These choose among Megatron's kernels.
KERNELS = (
    "apply_rope_fusion",
    "attention_backend",
    "batch_invariant_backend",
    "batch_invariant_collective",
    "batch_invariant_peer_tp_size",
    "bias_activation_fusion",
    "flash_attention_version",
    "inference_grouped_gemm_backend",
    "inference_moe_token_dispatcher_type",
    "moe_enable_deepep",
    "moe_ep_invariant_combine",
    "moe_flex_dispatcher_backend",
    "moe_grouped_gemm",
    "moe_pad_experts_for_cuda_graph_inference",
    "moe_permute_fusion",
    "moe_router_fusion",
    "moe_router_load_balancing_type",
    "moe_shared_expert_overlap",
    "moe_token_dispatcher_type",
    "transformer_impl",
    "use_fused_weighted_squared_relu",
    "use_mamba_mem_eff_path",
)
MODEL = (
    "fp32_residual_connection",
    "moe_router_enable_expert_bias",
    "moe_router_group_topk",
    "moe_router_num_groups",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
)
# Memory, logging, and whatever acts only in the backward pass or the update.
INERT = (
    "activation_checkpointing",
    "checkpoint",
    "converter_type",
    "cuda_graph_modules",
    "cuda_graph_warmup_steps",
    "distributed_data_parallel_config",
    "empty_unused_memory_level",
    "enabled",
    "fine_grained_activation_offloading",
    "force_reconvert_from_hf",
    "freeze_moe_router",
    "fused_linear_logprobs_chunk_size",
    "gradient_accumulation_fusion",
    "moe_aux_loss_coeff",
    "moe_per_layer_logging",
    "moe_router_bias_update_rate",
    "mtp_*",
    "offload_modules",
    "optimizer",
    "recompute_*",
    "scheduler",
    "train_iters",
    "use_gloo_process_groups",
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
# The keys that `_model` reads, beside LAYOUT, KERNELS and MODEL.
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
    if (context := section.take("context_parallel_size", 1)).value != 1:
        draft.unsupported(context, "context parallelism", 1)
    draft.settings["training.layout.cp"] = context
    fused = section.flag("use_fused_linear_logprobs")
    draft.settings["training.fused_linear_logprobs"] = fused
    draft.require_off(fused, "NeMo RL's fused logprobs")
    draft.require_off(draft.switch(section.inner("peft")), "LoRA")
    draft.require_off(section.take("fp32_lm_head"), "an output layer in float32")
    draft.stand_in(BATCHED, section.given(["defer_fp32_logits"]))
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
        for name in (*LAYOUT, "transformer_impl")
    )
    draft.settings["generation.shares_model"] = replace(colocated, value=bool(shared))
    host = training if colocated.value else None
    _model(draft, "generation", training if shared else merged, host)
    for name in sorted(own.keys.keys() & {*KERNELS, *MODEL, *MODEL_SIDE}):
        hosted = shared or (colocated.value and name == "env_vars")
        _own_key(draft, name, own, training, hosted)
    own.skip([*LAYOUT, *INERT])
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
    for name, short in LAYOUT.items():
        draft.put(f"{role}.layout.{short}", section.take(name, 1))
    # Megatron's sequence parallelism splits over TP ranks, and with one of them does nothing.
    sequence, split = section.flag("sequence_parallel"), draft.final(f"{role}.layout.tp") != 1
    draft.put(f"{role}.layout.sequence_parallel", replace(sequence, value=sequence.value and split))
    kernels = section.given(KERNELS)
    if draft.final(f"{role}.stack") == "native":
        silent = {name: it for name, it in NATIVE_DEFAULTS.items() if name not in kernels}
        kernels |= {name: section.take(name, it) for name, it in silent.items()}
    draft.options(role, kernels, kernels=True)
    overrides = section.inner("model_overrides")
    draft.options(role, section.given(MODEL) | overrides.given(overrides.keys))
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
