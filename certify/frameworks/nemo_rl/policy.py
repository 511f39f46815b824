"""A recipe's `policy`: the model, its two back ends, and sampling."""

from dataclasses import replace

from certify.core.errors import UsageError
from certify.core.resolved import Setting
from certify.core.schema import ROLES
from certify.core.wording import suggestion
from certify.frameworks.common.draft import BATCHED, SIZED, Draft
from certify.frameworks.common.generation import APART, sampling
from certify.frameworks.common.recipe import KeyReader, Recipe
from certify.frameworks.common.training import TEXT, model_changes
from certify.frameworks.nemo_rl import sources
from certify.frameworks.nemo_rl.dtensor import dtensor_training
from certify.frameworks.nemo_rl.megatron import megatron_generation, megatron_training
from certify.frameworks.nemo_rl.vllm import vllm_generation

BATCHING = ("logprob_batch_size", "logprob_chunk_size", "make_sequence_length_divisible_by")
INERT = (
    "generation_batch_size",
    "is_vlm",
    "max_grad_norm",
    "offload_optimizer_for_logprob",
    "optimizer",
    "quant_batch_size",
    "quant_calib_*",
    "quant_sequence_length",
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
        draft.inactive(dtensor, "Training runs on Megatron, not DTensor.", sources.BACK_ENDS)
    else:
        dtensor_training(draft, dtensor)
        draft.inactive(megatron, "Training runs on DTensor, not Megatron.", sources.BACK_ENDS)
    _generation(draft, policy.inner("generation"), megatron)
    _own_worker(draft, policy.take("worker_extension_cls_fqn"))
    policy.skip(INERT)
    draft.finish(policy)


def _own_worker(draft: Draft, worker: Setting) -> None:
    if worker.value:
        problem = "A run does not load this class, so it cannot see what that changes."
        fix = f"If it calls {sources.SWITCH}, pass training.stack=invariant."
        draft.add("caution", worker, problem, fix)
        draft.stand_in("a run goes without", {worker.key: worker})


def _model_changes(draft: Draft, policy: KeyReader) -> None:
    tokenizer = policy.inner("tokenizer")
    changes = tokenizer.given(["name", "chat_template", "chat_template_kwargs"])
    changes = {k: v for k, v in changes.items() if v.value != draft.settings["model.name"].value}
    draft.stand_in(TEXT, changes)
    model_changes(draft, policy.inner("hf_config_overrides"))
    draft.require_off(draft.switch(policy.inner("draft")), "speculative decoding")


def _batching(draft: Draft, policy: KeyReader) -> None:
    settings = policy.given(BATCHING)
    for name in "sequence_packing", "dynamic_batching":
        settings[name] = draft.switch(policy.inner(name))
    draft.settings |= {f"training.{name}": setting for name, setting in settings.items()}
    draft.stand_in(BATCHED, settings)
    draft.stand_in(SIZED, policy.given(["max_total_sequence_length"]))


def _generation(draft: Draft, section: KeyReader, megatron: KeyReader) -> None:
    backend = section.take("backend")
    if not isinstance(backend.value, str):
        raise UsageError(
            f"{section.recipe.files[0]} names no policy.generation.backend, so there is nothing "
            "to compare training with. Name a recipe that generates, such as one for GRPO."
        )
    draft.put("generation.engine", backend)
    given = section.given(["temperature", "top_p", "top_k"])
    sampling(draft, given, section.take("max_new_tokens"))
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
        draft.notes.append(APART)
    for other, names in BACK_ENDS.items():
        for inner in map(section.inner, names):
            if other != backend.value:
                why = f"The generation back end is {backend.value}, not {other}."
                draft.inactive(inner, why, sources.BACK_ENDS)
    draft.require_off(section.flag("real_quant"), "ModelOpt's quantisation")
    section.skip(GENERATION_INERT)
    draft.finish(section)
