"""slime's flags as a config."""

from dataclasses import replace
from typing import Any

from certify.config.tree import is_ours
from certify.core.errors import UsageError
from certify.core.resolved import Resolved, Setting
from certify.frameworks.base import Launch
from certify.frameworks.common.arguments import Arguments
from certify.frameworks.common.assemble import assemble, complete
from certify.frameworks.common.draft import SIZED, Draft
from certify.frameworks.common.generation import (
    APART,
    LAGGING,
    SAME_WEIGHTS,
    choose_stack,
    engine_arguments,
    passed_through,
    sampling,
)
from certify.frameworks.common.recipe import ABSENT, KeyReader, Recipe
from certify.frameworks.slime.flags import INERT
from certify.frameworks.slime.shape import read_shape
from certify.frameworks.slime.trainer import HOOKS, MODULE, OURS, SLIME, read_trainer

SGLANG = "sglang_"
LISTS = ("sglang_cuda_graph_bs",)
# The job's own code, which may sample otherwise or set any flag.
CUSTOM = ("custom_config_path", "custom_generate_function_path", "rollout_function_path")


class SlimeRecipe(Recipe):
    framework = "slime"

    def apply(self, override: str, place: str | None = None) -> None:
        name, equals, value = override.partition("=")
        super().apply(name.replace("-", "_") + equals + value, place)

    def spell(self, dotted: str) -> str:
        flag, dot, inner = dotted.partition(".")
        return f"--{flag.replace('_', '-')}{dot}{inner}"

    def fix(self, key: str, value: Any = ABSENT) -> str:
        if value is True:
            return f"Add {key}."
        return self.removal(key) if value is ABSENT or value is False else super().fix(key, value)


class ResolvedSlime(Resolved):
    def key(self, name: str) -> str:
        role, _, option = name.partition(".options.")
        prefix = "--sglang-" if role == "generation" else "--"
        return prefix + option.replace("_", "-") if option else name

    def our_kernels(self) -> str:
        hooks = " ".join(f"--{name.replace('_', '-')} {path}" for name, path in HOOKS.items())
        return f"Add {hooks}, and start SGLang with CERTIFY_SGLANG_INVARIANT=1."


def translate(launch: Launch) -> Resolved:
    arguments = Arguments(launch.arguments)
    recipe = SlimeRecipe([launch.path] if launch.path else [], launch.tree, launch.places)
    recipe.change(*arguments.flags(LISTS), noted=False)
    draft, flags = Draft(recipe, launch.overrides), recipe.root()
    flags.read |= {name for name in flags.keys if is_ours((name,))}
    if (name := flags.take("hf_checkpoint")).value is None and not draft.overridden("model.name"):
        raise UsageError("No model is named. Pass slime's flags after --, with --hf-checkpoint.")
    draft.put("model.name", name)
    read_shape(draft, flags)
    read_trainer(draft, flags)
    _generation(draft, flags)
    _loop(draft, flags, arguments.program)
    flags.skip(INERT)
    draft.finish(flags)
    complete(draft)
    nodes, each = flags.take("actor_num_nodes", 1), flags.take("actor_num_gpus_per_node", 8)
    return assemble(draft, ResolvedSlime, f"{nodes.value} × {each.value}")


def _generation(draft: Draft, flags: KeyReader) -> None:
    draft.put("generation.engine", Setting("sglang", "generation.engine"))
    draft.notes.append(APART)
    flags.skip(["sglang_router_*", "sglang_server_concurrency"])
    names = [name for name in flags.unread() if name.startswith(SGLANG)]
    server = KeyReader(flags.recipe, "", {name: (name,) for name in names})
    options = {k.removeprefix(SGLANG): it for k, it in passed_through(server, SGLANG).items()}
    flags.read |= set(names)
    native = options.pop("enable_deterministic_inference", None)
    switched = [replace(native, value="native")] if native and native.value else []
    if (training := draft.settings["training.stack"]).value == "invariant":
        switched.append(training)
        problem = "SGLang's switch is a variable, which no flag shows. A run takes it to be set."
        fix = "Set CERTIFY_SGLANG_INVARIANT=1 in the job's runtime environment."
        draft.add("caution", training, problem, fix)
        draft.notes.append("SGLang is taken to start with CERTIFY_SGLANG_INVARIANT=1")
    choose_stack(draft, switched)
    draft.put("generation.layout.tp", flags.take("rollout_num_gpus_per_engine", 1))
    for name in "ep_size", "expert_parallel_size":
        if name in options:
            draft.put("generation.layout.ep", options.pop(name))
    if (dtype := options.pop("dtype", None)) and dtype.value != "auto":
        draft.settings["generation.dtype"] = dtype
    for name in "config", "data_parallel_size", "pipeline_parallel_size":
        if (setting := options.pop(name, None)) and setting.value != 1:
            draft.unsupported(setting, "more than one SGLang scheduler")
    engine_arguments(draft, options)
    _sampling(draft, flags)


def _sampling(draft: Draft, flags: KeyReader) -> None:
    names = [f"rollout_{name}" for name in ("temperature", "top_p", "top_k")]
    given = {name.removeprefix("rollout_"): it for name, it in flags.given(names).items()}
    sampling(draft, given, flags.take("rollout_max_response_len"))
    lengths = flags.given(["rollout_max_context_len", "rollout_max_prompt_len"])
    draft.stand_in(SIZED, {it.key: it for it in lengths.values()})
    for name, neutral in ("top_p", 1), ("top_k", -1):
        if name in given and (setting := given[name]).value != neutral:
            fix = draft.recipe.fix(setting.key, neutral)
            if draft.settings["training.stack"].value == "invariant":
                draft.obstacle(setting, f"{MODULE} scores with no {name}.", fix, OURS)
            else:
                problem = f"Whether each side renormalises after {name} depends on slime's version."
                draft.add("caution", setting, problem, fix, SLIME)
    draft.stand_in("a run goes without", {it.key: it for it in flags.given(CUSTOM).values()})


def _loop(draft: Draft, flags: KeyReader, program: str) -> None:
    fix, lagging = draft.recipe.fix, []
    if "async" in program.rpartition("/")[2]:
        lagging.append((Setting(program, "program", "the command"), "Train with train.py."))
    masked = flags.flag("mask_offpolicy_in_partial_rollout").value
    if (partial := flags.flag("partial_rollout")).value and not masked:
        lagging.append((partial, fix(partial.key)))
    for name in "update_weights_interval", "flush_cache_interval":
        if (interval := flags.take(name, 1)).value != 1:
            lagging.append((interval, fix(interval.key, 1)))
    for setting, remedy in lagging:
        draft.add("reason", setting, LAGGING, remedy, SLIME)
        draft.notes.append(SAME_WEIGHTS)
    if (reused := flags.flag("use_rollout_logprobs")).value:
        problem = "The trainer may skip scoring, and then `certify diff` has nothing to compare."
        draft.add("caution", reused, problem, fix(reused.key), SLIME)
