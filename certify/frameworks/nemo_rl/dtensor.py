"""`policy.dtensor_cfg`: Transformers' models under FSDP2."""

import re
from dataclasses import replace

from certify.core.resolved import Setting
from certify.frameworks.common.draft import Draft
from certify.frameworks.common.recipe import KeyReader
from certify.frameworks.common.training import MERGED, adapter_dropout, adapters, fsdp_size
from certify.frameworks.nemo_rl import sources

INERT = (
    "_v2",
    "activation_checkpointing",
    "checkpoint",
    "clear_cache_every_n_steps",
    "cpu_offload",
    "defer_fsdp_grad_sync",
    "dp_replicate_size",
)
LORA_INERT = ("dropout_position", "lora_A_init", "use_triton")
PLAIN = "Transformers' layers and their own tensor-parallel plan stand in for"


def dtensor_training(draft: Draft, section: KeyReader) -> None:
    draft.put("training.engine", replace(section.take("enabled"), value="fsdp"))
    draft.put("training.stack", Setting("stock", "training.stack"))
    adapted = (lora := section.inner("lora_cfg")).flag("enabled").value
    fsdp_size(draft, "tp", section.take("tensor_parallel_size", 1), stock=not adapted)
    fsdp_size(draft, "cp", section.take("context_parallel_size", 1))
    _other_layers(draft, section)
    if adapted:
        _lora(draft, lora)
    else:
        draft.switch(lora)
    draft.environment("training", section.inner("env_vars"))
    section.skip(INERT)
    draft.finish(section)


def _other_layers(draft: Draft, section: KeyReader) -> None:
    plan = {"sequence_parallel": section.flag("sequence_parallel")}
    plan |= section.given(["custom_parallel_plan"])
    if draft.final("training.layout.tp") != 1:
        draft.stand_in(PLAIN, {name: it for name, it in plan.items() if it.value})
    automodel, parallelizer = section.inner("automodel_kwargs"), section.inner("moe_parallelizer")
    automodel.skip(["force_hf", "freeze_config"])
    draft.require_off(parallelizer.take("lm_head_precision"), "an output layer in another dtype")
    layers = {name: it for name, it in automodel.unread().items() if it.value}
    fixes = {name: draft.recipe.fix(it.key) for name, it in layers.items()}
    if (experts := section.take("expert_parallel_size", 1)).value != 1:
        layers["expert_parallel_size"] = experts
        fixes["expert_parallel_size"] = draft.recipe.fix(experts.key, 1)
    draft.stand_in(PLAIN, layers)
    for name, setting in layers.items():
        problem = "It takes NeMo Automodel's own layers, which certify's kernels do not cover."
        fix = f"{fixes[name]} Set {automodel.home}.force_hf=true too."
        draft.add("reason", setting, problem, fix, sources.AUTOMODEL)


def _lora(draft: Draft, section: KeyReader) -> None:
    targets = section.take("target_modules")
    if section.flag("match_all_linear").value or not targets.value:
        targets = replace(targets, value="all-linear")
    elif isinstance(targets.value, list) and "*" in str(targets.value):
        globs = (re.escape(str(name)).replace(r"\*", ".*") for name in targets.value)
        targets = replace(targets, value=rf"(.*\.)?({'|'.join(globs)})")
    others = section.given(["exclude_modules", "restore_from"])
    adapters(draft, section.take("dim", 8), section.take("alpha", 32), targets, others)
    adapter_dropout(draft, section.take("dropout"))
    problem = f"NeMo RL's own adapters add their output in training alone. {MERGED}"
    fix = "The job matches a run only if its trainer merges them too."
    draft.add("caution", section.take("enabled"), problem, fix)
    section.skip(LORA_INERT)
    draft.finish(section)
