"""Resolve the config's recipe, once, to the modules that each side quantises."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from certify.core.errors import UsageError
from certify.core.schema import ROLES, Config, Precision, Role
from certify.precision.modules import linear_modules
from certify.precision.recipe import Matcher, PrecisionFile, locate_recipe
from certify.protocol import Fp8, Model


@dataclass(frozen=True)
class Assignment:
    fp8: dict[Role, Fp8] = field(default_factory=dict)  # For the sides that quantise.
    idle_matchers: dict[str, str] = field(default_factory=dict)  # Each with the reason.

    @property
    def mxfp8(self) -> dict[Role, dict[str, str]]:
        """For each side, the modules that compute in MXFP8, and what they store."""
        plans = {role: it.modules for role, it in self.fp8.items() if it.format == "mxfp8"}
        return {role: plans.get(role, {}) for role in ROLES} if plans else {}

    def check(self, config: Config) -> None:
        """Only Megatron's own kernels have blockwise FP8."""
        for role, plan in self.fp8.items():
            side = config.side(role)
            if plan.format == "blockwise" and side.stack == "invariant":
                raise UsageError(
                    f"precision.recipe asks blockwise FP8 of {role}, and certify has no kernels "
                    f"for it. Use MXFP8 or BF16, or {role}.engine=megatron under native or stock."
                )
        stored = [
            {path for path, stores in plan.modules.items() if stores == "blockwise"}
            for plan in (self.fp8.get(role) or Fp8("", {}, []) for role in ROLES)
        ]
        if stored[0] != stored[1] and (config.steps or config.suite == "full"):
            raise UsageError(
                "precision.recipe stores weights in blockwise FP8 on one side alone, so a refit "
                "cannot be checked. Give fp8_param the same value in both recipes, or set steps=0."
            )


def assign(precision: Precision, model: Model) -> Assignment:
    if precision.recipe is None:
        return Assignment()
    if precision.dtype != "bf16":
        raise UsageError(
            f"precision.recipe needs precision.dtype=bf16, not {precision.dtype}: a recipe leaves "
            "its other modules in BF16."
        )
    recipe, layers = PrecisionFile(locate_recipe(precision.recipe)), linear_modules(model)
    winners = {module: recipe.match(module) for modules in layers for module in modules}
    inner = range(precision.first_layers_bf16, len(layers) - precision.last_layers_bf16)
    chosen = {module: winners[module] for layer in inner for module in layers[layer]}
    fp8 = {role: plan for role in ROLES if (plan := _plan(recipe, role, chosen))}
    idle = dict(_idle_matchers(recipe, winners))
    if not fp8:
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
    return Assignment(fp8, idle)


def _plan(recipe: PrecisionFile, role: Role, winners: dict[str, Matcher | None]) -> Fp8 | None:
    rules = {it: recipe.rule(it.config, role) for it in recipe.matchers if it in winners.values()}
    formats = {str(rule.format) for rule in rules.values() if rule.quantises}
    if len(formats) > 1:
        raise UsageError(f"{recipe.path} mixes MXFP8 and blockwise FP8 in {role}. Use one.")
    stores = {module: rules[matcher].stores for module, matcher in winners.items() if matcher}
    modules = {module: kind for module, kind in stores.items() if kind}
    matchers = [(matcher.pattern, rule.stores) for matcher, rule in rules.items()]
    return Fp8(formats.pop(), modules, matchers) if formats else None


def _idle_matchers(
    recipe: PrecisionFile, winners: dict[str, Matcher | None]
) -> Iterator[tuple[str, str]]:
    for matcher in recipe.matchers:
        if not matcher.enabled:
            yield matcher.name, "is disabled: it lacks `enabled: true`"
        elif not any(map(matcher.matches, winners)):
            yield matcher.name, "matches no module"
        elif matcher not in winners.values():
            yield matcher.name, "matches only modules that earlier matchers took"
        elif any(
            rule.format and not rule.overrides
            for rule in (recipe.rule(matcher.config, role) for role in ROLES)
        ):
            yield matcher.name, "names FP8, but lacks `override_nonquantized_autocast: true`"
