"""A recipe's `policy`: the model, its two back ends, and sampling."""

from dataclasses import replace

from certify.core.errors import UsageError
from certify.core.resolved import Setting
from certify.core.schema import ROLES, Sampling
from certify.core.wording import suggestion
from certify.frameworks.nemo_rl.draft import BATCHED, SIZED, Draft
from certify.frameworks.nemo_rl.megatron import megatron_generation, megatron_training
from certify.frameworks.nemo_rl.recipe import KeyReader, Recipe
from certify.frameworks.nemo_rl.vllm import vllm_generation

BATCHING = ("logprob_batch_size", "logprob_chunk_size", "make_sequence_length_divisible_by")
INERT = (
    "generation_batch_size",
    "max_grad_norm",
    "offload_optimizer_for_logprob",
    "optimizer",
    "refit_*",
    "scheduler",
    "train_*_batch_size",
)
GENERATION_INERT = (
    "_pad_token_id",
    "model_name",
    "port_range_*",
    "real_quant_export_*",
    "refit_*",
    "stop_*",
    "val_*",
)
DTENSOR_LAYOUT = {"tensor_parallel_size": "tp", "expert_parallel_size": "ep"}
DTENSOR_INERT = (
    "_v2",
    "activation_checkpointing",
    "checkpoint",
    "clear_cache_every_n_steps",
    "cpu_offload",
    "defer_fsdp_grad_sync",
    "dp_replicate_size",
)
BACK_ENDS = {
    "vllm": ("vllm_cfg", "vllm_kwargs"),
    "megatron": ("mcore_generation_config",),
    "sglang": ("sglang_cfg", "sglang_kwargs"),
}


def read_policy(draft: Draft, recipe: Recipe) -> None:
    policy = recipe.section("policy")
    if (name := policy.take("model_name")).value is None:
        raise UsageError(
            f"{recipe.files[0]} has no policy.model_name. Name a whole NeMo RL recipe, or a "
            "certify config, which has neither `policy` nor `defaults`."
        )
    draft.put("model.name", name)
    draft.put("router_replay", draft.switch(policy.inner("router_replay")))
    for role in ROLES:
        draft.settings[f"{role}.dtype"] = policy.take("precision", "bfloat16")
    _model_changes(draft, policy)
    _batching(draft, policy)
    megatron, dtensor = policy.inner("megatron_cfg"), policy.inner("dtensor_cfg")
    on_megatron, on_dtensor = megatron.flag("enabled"), dtensor.flag("enabled")
    if on_megatron.value == on_dtensor.value:
        problem = "NeMo RL needs exactly one of megatron_cfg and dtensor_cfg enabled."
        draft.add("unsupported", on_dtensor, problem, "Enable one, and disable the other.")
    if on_megatron.value:
        megatron_training(draft, megatron)
        draft.inactive(dtensor, "Training runs on Megatron, not DTensor.")
    else:
        _dtensor_training(draft, dtensor)
        draft.inactive(megatron, "Training runs on DTensor, not Megatron.")
    _generation(draft, policy.inner("generation"), megatron)
    policy.skip(INERT)
    draft.finish(policy)


def _model_changes(draft: Draft, policy: KeyReader) -> None:
    tokenizer = policy.inner("tokenizer")
    changes = tokenizer.given(["name", "chat_template", "chat_template_kwargs"])
    changes = {k: v for k, v in changes.items() if v.value != draft.settings["model.name"].value}
    draft.stand_in("the model's own tokenizer and chat template stand in for", changes)
    overrides = policy.inner("hf_config_overrides")
    overrides.skip(["router_aux_loss_coef"])
    for setting in overrides.unread().values():
        draft.unsupported(setting, "a change to config.json, only a model folder that has it")
    draft.require_off(draft.switch(policy.inner("draft")), "speculative decoding")


def _batching(draft: Draft, policy: KeyReader) -> None:
    settings = policy.given(BATCHING)
    for name in "sequence_packing", "dynamic_batching":
        settings[name] = draft.switch(policy.inner(name))
    draft.settings |= {f"training.{name}": setting for name, setting in settings.items()}
    draft.stand_in(BATCHED, settings)
    draft.stand_in(SIZED, policy.given(["max_total_sequence_length"]))


def _dtensor_training(draft: Draft, section: KeyReader) -> None:
    enabled = section.take("enabled")
    draft.put("training.engine", replace(enabled, value="transformers"))
    draft.put("training.stack", Setting("stock", "training.stack"))
    draft.notes.append("Transformers on one device stands in for DTensor's sharded model")
    for name, short in (DTENSOR_LAYOUT | {"context_parallel_size": "cp"}).items():
        if (size := section.take(name, 1)).value != 1:
            draft.unsupported(size, "DTensor's parallelism", 1)
        draft.settings[f"training.layout.{short}"] = size
    draft.require_off(section.flag("sequence_parallel"), "DTensor's parallelism")
    draft.require_off(draft.switch(section.inner("lora_cfg")), "LoRA")
    automodel = section.inner("automodel_kwargs")
    automodel.skip(["force_hf"])
    for setting in automodel.unread().values():
        draft.unsupported(setting, "NeMo Automodel's layers")
    draft.environment("training", section.inner("env_vars"))
    section.skip(DTENSOR_INERT)
    draft.finish(section)


def _generation(draft: Draft, section: KeyReader, megatron: KeyReader) -> None:
    backend = section.take("backend")
    if not isinstance(backend.value, str):
        raise UsageError(
            f"{section.recipe.files[0]} names no policy.generation.backend, so there is nothing "
            "to compare training with. Name a recipe that generates, such as one for GRPO."
        )
    draft.put("generation.engine", backend)
    _sampling(draft, section)
    colocated = draft.switch(section.inner("colocated"), True)
    draft.settings["generation.colocated"] = colocated
    if backend.value == "vllm":
        vllm_generation(draft, section.inner("vllm_cfg"), section.inner("vllm_kwargs"))
    elif backend.value == "megatron" and megatron.flag("enabled").value:
        megatron_generation(draft, section.inner("mcore_generation_config"), megatron, colocated)
    else:
        draft.put("generation.stack", Setting("stock", "generation.stack"))
        problem = "certify generates with vllm, or with megatron where that trains too."
        fix = f"Override it: {backend.key}=vllm."
        hint = "" if backend.value in BACK_ENDS else suggestion(backend.value, BACK_ENDS)
        draft.add("unsupported", backend, problem + hint, fix)
    one_engine = draft.final("generation.engine") == draft.final("training.engine")
    together = colocated.value and one_engine
    draft.put("placement", replace(colocated, value="colocated" if together else "dedicated"))
    if colocated.value and not together:
        draft.notes.append("the two engines run in processes of their own, and are not colocated")
    for other, names in BACK_ENDS.items():
        for inner in map(section.inner, names):
            if other != backend.value:
                draft.inactive(inner, f"The generation back end is {backend.value}, not {other}.")
    draft.require_off(section.flag("real_quant"), "ModelOpt's quantisation")
    section.skip(GENERATION_INERT)
    draft.finish(section)


def _sampling(draft: Draft, section: KeyReader) -> None:
    for name, setting in section.given(["temperature", "top_p", "top_k"]).items():
        if not (name == "top_k" and setting.value in (0, -1)):  # vLLM's ways to say none.
            draft.put(f"sampling.{name}", setting)
    # In a recipe this is a bound. Here every request would yield that many tokens.
    length, usual = section.take("max_new_tokens"), Sampling().max_new_tokens
    asked = length.place.startswith("Override")
    if asked or (isinstance(length.value, int) and length.value <= usual):
        draft.put("sampling.max_new_tokens", length)
    elif length.value is not None:
        draft.stand_in(SIZED, {"max_new_tokens": length})
