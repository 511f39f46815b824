"""Whether a recipe trains on tokens that older weights generated."""

from certify.core.maps import find
from certify.core.resolved import DEFAULT, Setting
from certify.frameworks.common.recipe import Recipe

LOOKAHEAD, STALENESS = "max_lookahead_versions", "max_staleness_versions"
# Each sampler's bounds on the lag, in weight versions. The first is 1 by default.
LAGS = {
    "in_order": (LOOKAHEAD, "warmup_lookahead_versions"),
    "ready_first": (STALENESS,),
    "weight_fifo": (STALENESS,),
    "windowed": (STALENESS,),
}


def asynchronous(recipe: Recipe) -> Setting:
    """The setting that allows a lag: a switch, a bound, or a sampler that certify does not know."""
    switch = recipe.section("grpo.async_grpo").flag("enabled")
    if switch.value or not find(recipe.tree, ("async_rl", "sampler")):
        return switch
    if not isinstance((whole := recipe.section("async_rl").take("sampler")).value, dict):
        return whole
    sampler = recipe.section("async_rl.sampler")
    name = sampler.take("name", "windowed" if STALENESS in sampler.keys else "in_order")
    if str(name.value) not in LAGS:
        return name
    first, *others = LAGS[name.value]
    bounds = sampler.take(first, 1), *map(sampler.take, others)
    return next((bound for bound in bounds if bound.value), bounds[0])


def without_lag(setting: Setting) -> str:
    """The fix for what `asynchronous` found."""
    if setting.key.endswith(".enabled"):
        return f"Set {setting.key}=false."
    if setting.key.endswith("_versions"):
        return f"Set {'+' * (setting.place == DEFAULT)}{setting.key}=0."
    return f"Use the sampler in_order, with {LOOKAHEAD}=0."
