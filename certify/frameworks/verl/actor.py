"""`actor_rollout_ref.actor` and `.model`: the trainer."""

from dataclasses import replace

from certify.core.resolved import Setting
from certify.frameworks.common.draft import BATCHED, Draft
from certify.frameworks.common.recipe import KeyReader
from certify.frameworks.common.training import (
    EVEN_STAGES,
    MEGATRON_INERT,
    MEGATRON_KERNELS,
    TEXT,
    adapters,
    fsdp_size,
    long_dtype,
    megatron_adapters,
    megatron_layout,
    model_changes,
)
from certify.frameworks.verl.sources import HOOK, OURS, VERL

ENGINES = {"dp": "fsdp", "fsdp": "fsdp", "fsdp2": "fsdp", "megatron": "megatron"}
ULYSSES = "ulysses_sequence_parallel_size"
BATCHING = ("pad_to_length", "use_dynamic_bsz", "use_prefix_grouper", "use_remove_padding")
# The loss, the update, memory and logging.
INERT = (
    "_target_",
    "calculate_*",
    "checkpoint",
    "clip_ratio*",
    "data_loader_seed",
    "entropy_*",
    "freeze_vision_tower",
    "grad_clip",
    "kl_loss_*",
    "load_weight",
    "loss_*",
    "optim",
    "policy_loss",
    "ppo_*",
    "profile*",
    "rollout_n",
    "shuffle",
    "tau_*",
    "tis_imp_ratio_cap",
    "use_kl_loss",
    "use_rollout_log_probs",
    "use_torch_compile",  # Of the entropy alone.
)
ENGINE_INERT = (
    "*_offload",
    "_target_",
    "entropy_*",
    "forward_only",
    "full_determinism",  # From run to run, which is not from batch to batch.
    "pad_*",
    "seed",
    "strategy",
    "use_remove_padding",
)
FSDP_INERT = (
    "forward_prefetch",
    "fsdp_size",
    "model_dtype",  # Of the master weights.
    "offload_policy",
    "reshard_after_forward",
    "turbo_config",
    "use_no_sync_for_gradient_accumulation",
    "use_orig_params",
    "use_torch_compile",
    "wrap_policy",
)
MCORE_INERT = (
    "dist*_ckpt_*",
    "dist_checkpointing_*",
    "distrib_optim_*",
    "max_seqlen_per_dp_cp_rank",
    "override_ddp_config",
    "use_distributed_optimizer",
    "use_mbridge",
    "use_megatron_fsdp",
    "vanilla_mbridge",
)
MODEL_INERT = (
    "_target_",
    "enable_activation_offload",
    "enable_gradient_checkpointing",
    "fused_kernel_options",
    "lora*",  # The rest of them, which need a rank.
    "target_*",
    "exclude_modules",
    "trust_remote_code",
    "use_shm",
)
STAGES = (
    "account_for_*_in_pipeline_split",
    "pipeline_model_parallel_layout",
    "virtual_pipeline_model_parallel_size",
)


def read_actor(draft: Draft, actor: KeyReader, model: KeyReader) -> None:
    group, strategy = draft.recipe.root().take("model_engine", "dp"), actor.take("strategy")
    chosen = group if group.value != "dp" or strategy.value is None else strategy
    if str(chosen.value) not in ENGINES:
        draft.unsupported(
            chosen, "this trainer, only FSDP or Megatron", "dp" if chosen is group else "fsdp2"
        )
    engine = ENGINES.get(str(chosen.value), "fsdp")
    draft.put("training.engine", replace(chosen, value=engine))
    changes = model.inner("override_config")
    attention = changes.take("attn_implementation", "flash_attention_2")
    sections = {"fsdp": actor.inner("fsdp_config"), "megatron": actor.inner("megatron")}
    section = sections.pop(engine)
    if engine == "fsdp":
        _fsdp(draft, section, actor, attention)
        _fsdp_lora(draft, model, actor.take("strategy", "fsdp"))
    else:
        _megatron(draft, section, actor)
        if (rank := model.inner("lora").size("rank", 0)).value > 0:
            megatron_adapters(draft, rank)
            _merged(draft, model)
    for other in sections.values():
        draft.inactive(other, f"Training runs on {engine}.", VERL)
    for owner in actor, section:
        draft.require_off(draft.switch(owner.inner("qat"), key="enable"), "quantised training")
    changes.skip(["moe_config"])
    model_changes(draft, changes.inner("model_config"))
    model_changes(draft, changes)
    _model(draft, model, actor)
    actor.skip([*INERT, str(chosen.value)])  # Another trainer's section is refused above.
    draft.finish(actor)


def _model(draft: Draft, model: KeyReader, actor: KeyReader) -> None:
    batching = actor.given(BATCHING) | model.given(["use_remove_padding"])
    actor.skip(["use_fused_kernels"])  # It follows the model's.
    if (fused := model.flag("use_fused_kernels")).value:
        problem = "verl's fused head has a matmul and a log-softmax of its own."
        draft.add("reason", fused, problem, draft.recipe.fix(fused.key, False), VERL)
        batching["use_fused_kernels"] = fused
    draft.stand_in(BATCHED, {name: it for name, it in batching.items() if it.value})
    draft.stand_in(TEXT, model.given(["tokenizer_path", "custom_chat_template"]))
    if (other := model.take("hf_config_path")).value not in (None, model.take("path").value):
        draft.unsupported(other, "another config.json, only a model folder that has it")
    if (liger := model.flag("use_liger")).value:
        problem = "Liger's kernels replace the trainer's layers, and not generation's."
        draft.obstacle(liger, problem, draft.recipe.fix(liger.key, False), VERL)
    if (tiled := draft.switch(model.inner("tiled_mlp"))).value:
        draft.stand_in("whole MLPs stand in for", {"tiled_mlp": tiled})
    if (mtp := model.inner("mtp")).flag("enable").value:
        draft.require_off(mtp.flag("enable_rollout"), "speculative decoding")
    model.skip(MODEL_INERT)
    draft.finish(model)


def _fsdp(draft: Draft, section: KeyReader, actor: KeyReader, attention: Setting) -> None:
    old, new = actor.size(ULYSSES, 1), section.size(ULYSSES, 1)
    fsdp_size(draft, "cp", old if old.value > 1 else new)
    precision = section.inner("mixed_precision")
    dtype = draft.settings["training.dtype"] = long_dtype(precision.take("param_dtype", "bf16"))
    if (buffers := long_dtype(precision.take("buffer_dtype", "fp32"))).value != "float32":
        draft.unsupported(buffers, "buffers, such as RoPE's frequencies, below float32", "fp32")
    precision.skip(["reduce_dtype"])
    draft.finish(precision)
    if (unused := long_dtype(section.take("dtype", "bf16"))).value not in ("bfloat16", dtype.value):
        why = f"FSDP computes in mixed_precision.param_dtype, which is {dtype.value}."
        draft.ignored(unused, why, draft.recipe.fix(f"+{dtype.key}", unused.value), VERL)
    draft.options("training", {"attn_implementation": attention}, kernels=True)
    section.skip([*ENGINE_INERT, *FSDP_INERT])
    draft.finish(section)


def _fsdp_lora(draft: Draft, model: KeyReader, strategy: Setting) -> None:
    rank, others = model.size("lora_rank", 0), ("exclude_modules", "target_parameters")
    if rank.value > 0:
        targets = model.take("target_modules", "all-linear")
        given = model.given([*others, "lora_adapter_path"])
        adapters(draft, rank, model.take("lora_alpha", 16), targets, given)
        _merged(draft, model)
        if strategy.value != "fsdp2":
            problem = f"{HOOK} merges adapters under FSDP2 alone."
            draft.add("reason", strategy, problem, draft.recipe.fix(strategy.key, "fsdp2"), OURS)
    elif (path := model.take("lora_adapter_path")).value:
        draft.unsupported(path, "adapters of an unknown rank")
    elif (unused := model.inner("lora").size("rank", 0)).value > 0:
        why = "FSDP takes its adapters' rank from lora_rank, which is 0."
        draft.ignored(unused, why, draft.recipe.fix(rank.key, unused.value), VERL)


def _merged(draft: Draft, model: KeyReader) -> None:
    if not (merge := model.inner("lora").flag("merge")).value:
        problem = "Generation serves the adapters with kernels of its own, which no trainer has."
        draft.obstacle(merge, problem, draft.recipe.fix(merge.key, True), OURS)


def _megatron(draft: Draft, section: KeyReader, actor: KeyReader) -> None:
    megatron_layout(draft, "training", section, section.flag("sequence_parallel", True))
    draft.settings["training.dtype"] = long_dtype(section.take("dtype", "bfloat16"))
    draft.require_off(section.flag("dynamic_context_parallel"), "a CP size that varies")
    if section.flag("use_dist_checkpointing").value:
        weights = section.given(["dist_checkpointing_path"])
        draft.stand_in("the model's own weights stand in for", weights)
    modes = [owner.inner("router_replay").take("mode", "disabled") for owner in (actor, section)]
    mode = modes[0] if modes[1].value == "disabled" else modes[1]
    # R2 replays the trainer's own earlier choice, which leaves its first scoring as it is.
    draft.put("router_replay", replace(mode, value=mode.value == "R3"))
    given = section.inner("override_transformer_config")
    router = given.take("moe_router_dtype")
    draft.settings["training.router"] = router if router.value else Setting(None, f"+{router.key}")
    if (fp8 := given.take("fp8")).value:
        draft.unsupported(fp8, "FP8 for the whole model")
        draft.settings["training.fp8"] = replace(
            fp8, value=given.take("fp8_recipe", "delayed").value
        )
    for owner in section, given:
        draft.stand_in(EVEN_STAGES, owner.given(owner.matching(STAGES)))
    given.skip([*MEGATRON_INERT, "fp8_*"])
    draft.options("training", given.given(MEGATRON_KERNELS), kernels=True)
    draft.options("training", given.given(given.unread()))
    draft.finish(section.inner("override_mcore_model_config"))
    section.skip([*ENGINE_INERT, *MCORE_INERT])
    draft.finish(section)
