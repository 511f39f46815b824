"""Resolve the config's recipe, once, to the modules that each side quantises."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from certify.config.schema import ROLES, Precision, Role
from certify.errors import UsageError
from certify.precision.modules import linear_modules
from certify.precision.recipe import Matcher, Recipe, locate_recipe
from certify.protocol import Model


@dataclass(frozen=True)
class Assignment:
    # For each side, the modules that compute in MXFP8 and what they store: "mxfp8" or "bf16".
    mxfp8: dict[Role, dict[str, str]] = field(default_factory=dict)
    idle_matchers: dict[str, str] = field(default_factory=dict)  # Each with the reason.


def assign(precision: Precision, model: Model) -> Assignment:
    if precision.recipe is None:
        return Assignment()
    if precision.dtype != "bf16":
        raise UsageError(
            f"precision.recipe needs precision.dtype=bf16, not {precision.dtype}: a recipe leaves "
            "its other modules in BF16."
        )
    recipe, layers = Recipe(locate_recipe(precision.recipe)), linear_modules(model)
    winners = {module: recipe.match(module) for modules in layers for module in modules}
    inner = range(precision.first_layers_bf16, len(layers) - precision.last_layers_bf16)
    mxfp8: dict[Role, dict[str, str]] = {role: {} for role in ROLES}
    for module in (module for layer in inner for module in layers[layer]):
        if matcher := winners[module]:
            for role in ROLES:
                rule = recipe.rule(matcher.config, role)
                if rule.quantises:
                    mxfp8[role][module] = "mxfp8" if rule.stored else "bf16"
    idle = dict(_idle_matchers(recipe, winners))
    if not any(mxfp8.values()):
        reasons = [f"The matcher {name} {why}." for name, why in idle.items()]
        if len(inner) < len(layers):
            reasons.append(
                f"first_layers_bf16={precision.first_layers_bf16} and last_layers_bf16="
                f"{precision.last_layers_bf16} leave {len(inner)} of {len(layers)} layers."
            )
        example = next(reversed(winners), "decoder.layers.0.mlp.linear_fc2")
        raise UsageError(
            f"precision.recipe={precision.recipe} quantises no module of {model.name}. "
            f"{' '.join([*reasons, 'Modules'])} have paths such as {example}."
        )
    return Assignment(mxfp8, idle)


def _idle_matchers(recipe: Recipe, winners: dict[str, Matcher | None]) -> Iterator[tuple[str, str]]:
    for matcher in recipe.matchers:
        if not matcher.enabled:
            yield matcher.name, "is disabled: it lacks `enabled: true`"
        elif not any(map(matcher.matches, winners)):
            yield matcher.name, "matches no module"
        elif matcher not in winners.values():
            yield matcher.name, "matches only modules that earlier matchers took"
        elif any(
            rule.mxfp8 and not rule.overrides
            for rule in (recipe.rule(matcher.config, role) for role in ROLES)
        ):
            yield matcher.name, "names MXFP8, but lacks `override_nonquantized_autocast: true`"
