"""A NeMo RL recipe and its overrides as a config, with an account of every departure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from certify.config.build import build_config, settings_of
from certify.config.tree import Places, Tree, override_key, read_override
from certify.core.maps import Key, find, leaves, merge, nested
from certify.core.resolved import Resolved, Setting
from certify.core.schema import ROLES, Config, Grpo, Precision
from certify.core.wording import spelt
from certify.frameworks.nemo_rl import sources
from certify.frameworks.nemo_rl.asynchrony import asynchronous
from certify.frameworks.nemo_rl.draft import OUR_KERNELS, Draft
from certify.frameworks.nemo_rl.inheritance import Family
from certify.frameworks.nemo_rl.policy import read_policy
from certify.frameworks.nemo_rl.recipe import ABSENT, Recipe, changed
from certify.frameworks.nemo_rl.rules import ResolvedRecipe, unprocessed_logprobs
from certify.inputs.experts import described, has_experts

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# A slip in the indentation puts these at the top level.
OF_THE_POLICY = (
    "dtensor_cfg",
    "dynamic_batching",
    "mcore_generation_config",
    "megatron_cfg",
    "model_name",
    "sequence_packing",
    "vllm_cfg",
)


def translate(family: Family, overrides: Sequence[str]) -> Resolved:
    recipe = Recipe(family)
    for override in overrides:
        if not _is_ours(override_key(override)):
            recipe.override(override)
    asked, asked_places = _our_keys(recipe, overrides)
    draft = Draft(asked)
    read_policy(draft, recipe)
    _beyond_the_policy(draft, recipe)
    _one_precision(draft)

    def build() -> Config:
        return build_config(merge(draft.tree, asked), draft.places | asked_places)

    config = build()
    _complete_layouts(draft, config)
    _megatron_logprobs(draft, config)
    config = build()
    settings = settings_of(config, draft.places | asked_places)
    settings |= {name: it for name, it in draft.settings.items() if not draft.overridden(name)}
    resolved = ResolvedRecipe(config, settings, list(map(str, recipe.files)), True, draft.findings)
    _refuse_false_passes(draft, resolved)
    return replace(resolved, notes=[f"recipe: {note}" for note in _notes(draft, recipe, config)])


def _refuse_false_passes(draft: Draft, resolved: Resolved) -> None:
    """A run has one log-softmax for both sides, and would pass where the recipe's job does not."""
    for finding in unprocessed_logprobs(resolved):
        problem = "certify cannot run sides whose logprobs mean different things."
        draft.add("unsupported", finding.setting, problem, finding.fix)
    packing = draft.settings["training.sequence_packing"]
    if packing.value and resolved.config.training.stack == "native":
        draft.unsupported(packing, "NeMo RL's own log-softmax for packed sequences", False)


def _is_ours(key: Key) -> bool:
    if key[0] == "grpo":  # Both have this section, with no key in common.
        return len(key) > 1 and key[1] in Grpo.model_fields
    return key[0] in Config.model_fields


def _our_keys(recipe: Recipe, overrides: Sequence[str]) -> tuple[Tree, Places]:
    """Keys of a certify config, from the recipe's files and then from overrides."""
    asked: Tree = {}
    places: Places = {}
    for key in [key for key, _ in leaves(recipe.tree) if _is_ours(key)]:
        asked = merge(asked, nested(key, recipe.value(key)))
        places |= {key[: end + 1]: recipe.place(key[: end + 1]) for end in range(len(key))}
    for override in overrides:
        if _is_ours(override_key(override)):
            change, changed_places = read_override(override)
            asked, places = merge(asked, change), places | changed_places
    return asked, places


def _beyond_the_policy(draft: Draft, recipe: Recipe) -> None:
    draft.settings |= {
        "asynchronous": asynchronous(recipe),
        "force_on_policy_ratio": recipe.section("loss_fn").flag("force_on_policy_ratio"),
    }
    if draft.settings["asynchronous"].value:
        draft.notes.append("both sides have the same weights, though the recipe lets them differ")
    checkpoint = recipe.section("checkpointing").unread().get("pretrained_checkpoint")
    if checkpoint and checkpoint.value:
        draft.unsupported(checkpoint, "a Megatron checkpoint, only a Hugging Face one")
    for name in recipe.tree:
        if name.startswith("policy.") or name in OF_THE_POLICY:
            setting = Setting("...", name, recipe.place((name,)))
            fix = "Nest it under policy, one key a level."
            draft.ignored(setting, "Nothing reads it at the top level.", fix, sources.INHERITANCE)


def _one_precision(draft: Draft) -> None:
    """A recipe has a precision for each side, and a config has one for both."""
    description = described(str(draft.final("model.name")))
    if description is not None and not description.get("num_experts_per_tok"):
        for role in ROLES:
            draft.settings.pop(f"{role}.router", None)
    for name in Precision.model_fields:
        generation, training = (draft.settings.get(f"{role}.{name}") for role in ROLES)
        if training is None:
            continue
        if training.value is not None:
            value = DTYPES.get(str(training.value), training.value)
            draft.put(f"precision.{name}", replace(training, value=value))
        if draft.overridden(f"precision.{name}"):
            for role in ROLES:
                draft.settings.pop(f"{role}.{name}", None)
        elif name == "router" and training.value is None:
            draft.unsupported(training, "a router in the model's own dtype", "fp32")
        elif name == "recipe" and generation is None:
            draft.settings["generation.recipe"] = Setting(None, training.key)
            if training.value:
                draft.unsupported(training, "a precision file that reaches training alone")
        elif generation and generation.value != training.value:
            problem = f"certify cannot run a different {name} on each side."
            fix = f"Make them equal, or set precision.{name} for both."
            draft.add("unsupported", generation, problem, fix)


def _complete_layouts(draft: Draft, config: Config) -> None:
    """The sizes that NeMo RL leaves to the engine and to the cluster."""
    layout = config.generation.layout
    if config.generation.engine == "vllm" and layout.ep == 1 and has_experts(config):
        split = draft.settings.get("generation.layout.tp", draft.settings["generation.engine"])
        draft.put("generation.layout.etp", replace(split, value=layout.tp))
    layouts = {role: config.side(role).layout for role in ROLES}
    ranks = math.lcm(*(each.ranks for each in layouts.values()))
    for role, layout in layouts.items():
        if config.placement == "colocated" and layout.ranks != ranks:
            size = ranks // (layout.tp * layout.pp)
            draft.put(f"{role}.layout.dp", Setting(size, f"{role}.layout.dp", "colocation"))


def _megatron_logprobs(draft: Draft, config: Config) -> None:
    """Where the two kinds differ, Megatron's own sampler returns the one that the job reads."""
    side, mode = config.generation, draft.settings.get("generation.logprobs_mode")
    own = side.engine == "megatron" and side.stack != "invariant"
    if mode and own and config.sampling.processes:
        draft.put("generation.options.logprobs_mode", mode)


def _notes(draft: Draft, recipe: Recipe, config: Config) -> Iterator[str]:
    yield from recipe.changes
    for key, value in leaves(draft.asked):
        before = find(draft.tree, key, ABSENT)
        if before is not ABSENT and before != value:
            yield changed(".".join(key), before, value)
    cluster = recipe.section("cluster")
    nodes, each = (cluster.take(name, 1).value for name in ("num_nodes", "gpus_per_node"))
    ranks = " and ".join(f"{config.side(role).layout.ranks} for {role}" for role in ROLES)
    yield f"the ranks are {ranks}, in place of a cluster of {nodes} × {each} GPUs"
    yield f"{config.prompts or 'the built-in prompts'} in place of the recipe's data"
    if config.steps:
        yield "updates use certify's own rewards, loss and optimiser settings"
    routers = [f"{role}.router" in draft.settings for role in ROLES]
    if routers == [False, True] and config.generation.stack == "invariant" and has_experts(config):
        yield f"generation routes in {config.precision.router}, as training does"
    if ignored := [it.setting.key for it in draft.findings if it.kind == "ignored"]:
        yield f"ignored in whole or in part, as in NeMo RL: {', '.join(ignored)}"
    yield from dict.fromkeys(draft.notes)
    replaced = dict(draft.replaced)
    each_side = [OUR_KERNELS.format(f"for {role}") for role in ROLES]
    if (both := replaced.get(each_side[0])) and both == replaced.get(each_side[1]):
        replaced |= {OUR_KERNELS.format("on both sides"): both} | {it: {} for it in each_side}
    for what, values in replaced.items():
        if values:
            yield f"{what} {', '.join(f'{name}={spelt(value)}' for name, value in values.items())}"
