"""The settings of TRL's GRPO, from its flat YAML and its flags, as a config."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from certify.config.tree import is_ours, read_file
from certify.core.errors import UsageError
from certify.core.resolved import ARITHMETIC, OUR_STACKS, Resolved, Setting
from certify.core.schema import ModelChoice
from certify.frameworks.base import Launch
from certify.frameworks.common.arguments import Arguments
from certify.frameworks.common.assemble import assemble, complete
from certify.frameworks.common.draft import SIZED, Draft
from certify.frameworks.common.generation import (
    APART,
    choose_stack,
    engine_arguments,
    own_sampling,
    sampling,
    switched_stacks,
)
from certify.frameworks.common.recipe import KeyReader, Recipe
from certify.frameworks.common.training import TEXT
from certify.frameworks.trl.keys import INERT
from certify.frameworks.trl.trainer import TRL, read_trainer
from certify.inputs.model import known_model

IMPORT = "from harnesses.frameworks.trl import GRPOTrainer"
SAMPLING = ("temperature", "top_p", "top_k")
# What alters generation's logits alone, with the values that do nothing.
NEUTRAL = {"repetition_penalty": 1, "vllm_structured_outputs_regex": None}
# Of `generation_kwargs`, those that leave a token's distribution alone.
HARMLESS = ("*_special_tokens", "detokenize", "ignore_eos", "*stop*", "max_*tokens", "seed")
# vLLM's arguments, after `vllm_`. Some are only in older releases of TRL.
VLLM = {
    "enable_prefix_caching": "enable_prefix_caching",
    "gpu_memory_utilization": "gpu_memory_utilization",
    "max_model_len": "max_model_len",
    "max_model_length": "max_model_len",
    "model_impl": "model_impl",
}
OTHER_DECODERS = ("use_transformers_continuous_batching", "use_transformers_paged")


class TrlRecipe(Recipe):
    framework = "TRL"


class ResolvedTrl(Resolved):
    def our_kernels(self) -> str:
        return (
            f"In the job's script, write `{IMPORT}`. No setting shows that, so pass certify "
            f"{OUR_STACKS}."
        )


def translate(launch: Launch) -> Resolved:
    recipe = _recipe(launch)
    draft, keys = Draft(recipe, launch.overrides), recipe.root()
    keys.read |= {name for name in keys.keys if is_ours((name,)) or name == "grpo"}
    name = keys.take("model_name_or_path")
    if name.value is None and not draft.overridden("model.name"):
        raise UsageError("No model is named. Set model_name_or_path.")
    draft.put("model.name", name)
    options = read_trainer(draft, keys)
    variables = keys.inner("env")
    switched = switched_stacks("vllm", variables)
    if (vllm := keys.flag("use_vllm")).value:
        draft.put("generation.engine", Setting("vllm", "generation.engine", vllm.place))
        choose_stack(draft, switched)
        _vllm(draft, keys)
    else:
        _transformers(draft, keys, options)
    draft.environment("generation", variables)
    draft.environment("training", variables)
    _sampling(draft, keys)
    draft.stand_in(TEXT, keys.given(["chat_template", "chat_template_kwargs", "system_prompt"]))
    keys.skip(INERT)
    draft.finish(keys)
    complete(draft)
    return assemble(draft, ResolvedTrl)


def _recipe(launch: Launch) -> TrlRecipe:
    arguments = Arguments(launch.arguments)
    recipe = TrlRecipe([launch.path] if launch.path else [], launch.tree, launch.places)
    if path := arguments.take("--config"):
        if launch.path:
            raise UsageError(f"Both {launch.path} and --config {path} name a recipe. Keep one.")
        recipe = TrlRecipe([Path(path)], *read_file(Path(path)))
    flags, places = arguments.flags(["lora_target_modules"])
    for name, value in flags.items():
        # Transformers' parser turns a flag off by --no_NAME.
        off = name.startswith("no_") and name != "no_cuda" and value is True
        key = name.removeprefix("no_") if off else name
        recipe.change({key: False if off else value}, {(key,): places[name,]}, noted=False)
    return recipe


def _vllm(draft: Draft, keys: KeyReader) -> None:
    draft.notes.append(APART)
    given = keys.given(f"vllm_{name}" for name in VLLM)
    options = {VLLM[name.removeprefix("vllm_")]: it for name, it in given.items()}
    switch = keys.take("use_vllm")
    options["logprobs_mode"] = replace(switch, value="processed_logprobs")
    own_sampling(options, switch)
    engine_arguments(draft, options)
    draft.put("generation.layout.tp", keys.take("vllm_tensor_parallel_size", 1))
    keys.skip(["cache_implementation", *OTHER_DECODERS])
    if (mode := keys.take("vllm_mode", "colocate")).value != "colocate":
        problem = "The server has settings of its own, and certify's GRPOTrainer does not reach it."
        draft.obstacle(mode, problem, draft.recipe.fix(mode.key, "colocate"), TRL)
    ours, theirs = draft.settings["training.dtype"], _vllm_dtype(draft, keys)
    if theirs and theirs != ours.value and not draft.overridden("precision.dtype"):
        problem = f"vLLM computes in the checkpoint's {theirs}, and training in {ours.value}."
        fix = (
            "Set bf16=true and fp16=false."
            if theirs == "bfloat16"
            else "Set fp16=true and bf16=false."
        )
        draft.obstacle(ours, problem, fix, ARITHMETIC)


def _vllm_dtype(draft: Draft, keys: KeyReader) -> str | None:
    """TRL passes vLLM none, and vLLM halves float32."""
    if (dtype := keys.take("vllm_dtype", "auto").value) != "auto":
        return str(dtype)
    with suppress(UsageError):  # That is reported as a refusal.
        if model := known_model(ModelChoice(name=str(draft.final("model.name")))):
            stored = model.config.get("dtype") or model.config.get("torch_dtype")
            return "float16" if stored == "float16" else "bfloat16"
    return None


def _transformers(draft: Draft, keys: KeyReader, options: dict[str, Setting]) -> None:
    switch = keys.flag("use_vllm")
    draft.put("generation.engine", Setting("transformers", "generation.engine", switch.place))
    draft.put("generation.stack", Setting("stock", "generation.stack"))
    draft.options("generation", options, kernels=True)
    # TRL passes these to `generate`, in place of the checkpoint's.
    passed = replace(switch, value={"repetition_penalty": 1.0})
    draft.options("generation", {"override_generation_config": passed})
    others = keys.given(["cache_implementation", *OTHER_DECODERS])
    draft.stand_in("plain decoding stands in for", {k: v for k, v in others.items() if v.value})
    problem = "certify's GRPOTrainer needs the logprobs that colocated vLLM returns."
    draft.add("reason", switch, problem, draft.recipe.fix(switch.key, True), TRL)
    keys.skip(["vllm_*"])


def _sampling(draft: Draft, keys: KeyReader) -> None:
    given, fix = keys.given(SAMPLING), draft.recipe.fix
    sampling(draft, given, keys.take("max_completion_length"))
    draft.stand_in(SIZED, keys.given(["max_prompt_length"]))
    if (least := keys.take("min_p", 0)).value:
        draft.unsupported(least, "min-p sampling", 0)
    truncated = draft.final("sampling.top_k") or draft.final("sampling.top_p") not in (None, 1)
    if truncated and not (mask := keys.flag("vllm_importance_sampling_correction", True)).value:
        problem = "Without it, generation alone renormalises after top_p and top_k."
        draft.obstacle(mask, problem, fix(mask.key, True), TRL)
    problem = "It changes what generation samples from, and the trainer does not follow."
    for name, setting in keys.given(NEUTRAL).items():
        if setting.value != NEUTRAL[name]:
            draft.obstacle(setting, problem, fix(setting.key, NEUTRAL[name]), TRL)
    extra = keys.inner("generation_kwargs")
    extra.skip(HARMLESS)
    for setting in extra.given(extra.unread()).values():
        draft.obstacle(setting, problem, fix(setting.key), TRL)
