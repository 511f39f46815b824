"""From a draft to a config, with an account of every departure from the recipe."""

import math
from collections.abc import Iterator
from dataclasses import replace

from certify.config.build import build_config, settings_of
from certify.core.maps import find, leaves, merge
from certify.core.resolved import Resolved, Setting
from certify.core.schema import ROLES, Config, Precision
from certify.core.wording import spelt
from certify.frameworks.common.draft import OUR_KERNELS, Draft
from certify.frameworks.common.recipe import ABSENT, changed
from certify.inputs.experts import described, has_experts

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def configured(draft: Draft) -> Config:
    return build_config(merge(draft.tree, draft.asked), draft.places | draft.asked_places)


def complete(draft: Draft) -> Config:
    """Settle what depends on both sides, or on the model."""
    _one_precision(draft)
    config = configured(draft)
    experts = has_experts(config)
    if (router := draft.settings.get("training.router")) and router.value is None and experts:
        draft.unsupported(router, "a router in the model's own dtype", "fp32")
    if experts:
        _expert_layouts(draft, config)
    _colocated_layouts(draft, configured(draft))
    if "stock" not in (config.generation.stack, config.training.stack):
        for reason in draft.left_out:
            problem = "A run would go without it, and pass where the job does not."
            draft.add("unsupported", reason.setting, problem, reason.fix)
    return configured(draft)


def assemble(draft: Draft, kind: type[Resolved], cluster: str = "") -> Resolved:
    config, files = configured(draft), list(map(str, draft.recipe.files))
    settings = settings_of(config, draft.places | draft.asked_places)
    settings |= {name: it for name, it in draft.settings.items() if not draft.overridden(name)}
    notes = [f"recipe: {note}" for note in _notes(draft, config, cluster)]
    return kind(config, settings, files, True, draft.findings, notes)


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
        elif name == "recipe" and generation is None:
            draft.settings["generation.recipe"] = Setting(None, training.key)
            if training.value:
                draft.unsupported(training, "a precision file that reaches training alone")
        elif generation and generation.value != training.value:
            problem = f"certify cannot run a different {name} on each side."
            fix = f"Make them equal, or set precision.{name} for both."
            draft.add("unsupported", generation, problem, fix)


def _expert_layouts(draft: Draft, config: Config) -> None:
    """Where a recipe has no expert tensor parallelism, the engine derives it."""
    for role in ROLES:
        side, key = config.side(role), f"{role}.layout.etp"
        split = draft.settings.get(f"{role}.layout.tp", draft.settings[f"{role}.engine"])
        if side.engine in ("vllm", "sglang"):
            draft.put(key, replace(split, value=max(1, side.layout.tp // side.layout.ep)))
        elif (given := draft.settings.get(key)) and given.value is None:
            draft.put(key, replace(given, value=side.layout.tp))


def _colocated_layouts(draft: Draft, config: Config) -> None:
    layouts = {role: config.side(role).layout for role in ROLES}
    ranks = math.lcm(*(each.ranks for each in layouts.values()))
    for role, layout in layouts.items():
        if config.placement == "colocated" and layout.ranks != ranks:
            size = ranks // (layout.tp * layout.pp * layout.cp)
            draft.put(f"{role}.layout.dp", Setting(size, f"{role}.layout.dp", "colocation"))


def _notes(draft: Draft, config: Config, cluster: str) -> Iterator[str]:
    yield from draft.recipe.changes
    for key, value in leaves(draft.asked):
        before = find(draft.tree, key, ABSENT)
        if before is not ABSENT and before != value:
            yield changed(".".join(key), before, value)
    ranks = " and ".join(f"{config.side(role).layout.ranks} for {role}" for role in ROLES)
    yield f"the ranks are {ranks}" + f", in place of a cluster of {cluster} GPUs" * bool(cluster)
    yield f"{config.prompts or 'the built-in prompts'} in place of the recipe's data"
    if config.steps:
        yield "updates use certify's own rewards, loss and optimiser settings"
    routers = [f"{role}.router" in draft.settings for role in ROLES]
    if routers == [False, True] and config.generation.stack == "invariant" and has_experts(config):
        yield f"generation routes in {config.precision.router}, as training does"
    if ignored := [it.setting.key for it in draft.findings if it.kind == "ignored"]:
        yield f"ignored in whole or in part, as in {draft.recipe.framework}: {', '.join(ignored)}"
    yield from dict.fromkeys(draft.notes)
    replaced = dict(draft.replaced)
    each_side = [OUR_KERNELS.format(f"for {role}") for role in ROLES]
    if (both := replaced.get(each_side[0])) and both == replaced.get(each_side[1]):
        replaced |= {OUR_KERNELS.format("on both sides"): both} | {it: {} for it in each_side}
    for what, values in replaced.items():
        if values:
            yield f"{what} {', '.join(f'{name}={spelt(value)}' for name, value in values.items())}"
