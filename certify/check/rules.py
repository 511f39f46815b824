"""Why the two sides of a config or a recipe cannot be bitwise. No rule loads a model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from certify.core.errors import UsageError
from certify.core.limits import limits_of
from certify.core.resolved import ARITHMETIC, OUR_KERNELS, Finding, Resolved, must_set
from certify.core.schema import ROLES, Config, Role
from certify.inputs.experts import has_experts, probable_spec
from certify.precision.recipe import PrecisionFile, locate_recipe
from certify.protocol import Model, Setup

STOCK = "measured on Transformers, megatron-core 0.21.0 and vLLM 0.35.0"
ACROSS_ENGINES = "measured on vLLM 0.35.0 against Transformers"
ACROSS_STACKS = "measured on megatron-core 0.21.0"
# Their scales are shared between rows.
ACROSS_ROWS = ("delayed", "tensorwise", "nvfp4")


def apply_rules(resolved: Resolved) -> list[Finding]:
    """The general rules, then the framework's, then those of an engine's own kernels."""
    config = resolved.config
    findings = [*_stacks(resolved), *_precision(resolved), *_precision_file(resolved)]
    findings += resolved.own_rules()
    if _native_on_both(config) and "invariant" not in (config.side(it).stack for it in ROLES):
        rules = limits_of(config.training.engine).rules
        findings += rules(resolved, has_experts(config), probable_spec(config))
    return findings


def _native_on_both(config: Config) -> bool:
    """Whether the sides share an engine that has an invariant mode of its own for both."""
    if config.generation.engine != config.training.engine:
        return False
    limits, model = limits_of(config.training.engine), Model(config.model.name, {}, None, None)
    can = limits and limits.capabilities(Setup(config, "training", model))
    return bool(can) and "native" in can.stacks and can.roles == ROLES


def _stacks(resolved: Resolved) -> Iterator[Finding]:
    generation, training = resolved.config.generation, resolved.config.training
    if generation.stack == training.stack == "invariant":
        yield from _replaced_kernels(resolved)
        return
    fix = resolved.our_kernels()
    # A framework may have no switch for an engine's own invariant mode.
    if _native_on_both(resolved.config) and not resolved.is_recipe:
        fix = f"Set stack=native on both sides, or {OUR_KERNELS}."
    stock: list[Role] = [role for role in ROLES if resolved.config.side(role).stack == "stock"]
    if stock:
        problem = f"The stock kernels of {' and '.join(stock)} change their sums with the batch."
        setting = replace(resolved.get(f"{stock[0]}.stack"), key=f"{stock[0]}.stack")
        yield Finding("reason", setting, problem, fix, STOCK)
    if generation.engine != training.engine:
        problem = f"The kernels of {generation.engine} and {training.engine} round differently."
        setting = resolved.get("generation.engine")
        yield Finding("reason", setting, problem, fix, ACROSS_ENGINES)
    elif generation.stack != training.stack and not stock:
        problem = f"The {generation.stack} and {training.stack} stacks are different kernels."
        yield Finding("reason", resolved.get("generation.stack"), problem, fix, ACROSS_STACKS)
    if training.stack != "invariant" and (size := resolved.get("training.layout.cp")).value != 1:
        problem = "The engine's own context parallelism splits attention's sums in training alone."
        yield must_set("reason", size, problem, 1, ARITHMETIC)


def _replaced_kernels(resolved: Resolved) -> Iterator[Finding]:
    kernels = {role: resolved.config.side(role).kernels for role in ROLES}
    for operator in dict(kernels["generation"].items() ^ kernels["training"].items()):
        role = "generation" if operator in kernels["generation"] else "training"
        problem = f"The sides use different {operator} kernels, which must round alike."
        setting = resolved.get(f"{role}.kernels.{operator}")
        yield Finding("caution", setting, problem, "`certify run` shows whether they do.")


def _precision(resolved: Resolved) -> Iterator[Finding]:
    for name, what in {
        "dtype": "The dtypes differ",
        "router": "The routers' dtypes differ, which can flip the choice of experts",
        "recipe": "The precision files differ",
        "first_layers_bf16": "Different layers stay in BF16",
        "last_layers_bf16": "Different layers stay in BF16",
    }.items():
        yield from resolved.unequal(name, "reason", what, ARITHMETIC)
    fp8 = [resolved.get(f"{role}.fp8") for role in ROLES]
    quantised = [setting for setting in fp8 if setting.value]
    if fp8[0].value != fp8[1].value:
        problem = (
            f"FP8 is {fp8[0].value or 'off'} in generation, {fp8[1].value or 'off'} in training."
        )
        fix = "Use one format on both sides, or none."
        yield Finding("reason", resolved.as_written(quantised[0]), problem, fix, ARITHMETIC)
    for setting in quantised[-1:]:
        if setting.value in ACROSS_ROWS:
            problem = "This format's scales depend on the other rows of a batch."
            fix = f"Use mxfp8 or BF16, not {setting.value}."
            yield Finding("reason", resolved.as_written(setting), problem, fix, ARITHMETIC)
    cache = resolved.get("generation.options.kv_cache_dtype")
    if str(cache.value).startswith(("fp8", "nvfp4", "int")):
        problem = "Generation rounds its cached keys and values, and training does not."
        yield must_set("reason", cache, problem, "auto", ARITHMETIC)
    if (state := resolved.get("generation.mamba_state", "float32")).value != "float32":
        problem = "Generation rounds Mamba's state at each step, and training's scan does not."
        yield must_set("reason", state, problem, "float32", ARITHMETIC)


def _precision_file(resolved: Resolved) -> Iterator[Finding]:
    if (file := resolved.config.precision.recipe) is None:
        return
    with suppress(UsageError):  # That is reported as a refusal.
        for matcher, role in PrecisionFile(locate_recipe(file)).one_sided():
            problem = f"Its matcher {matcher} quantises modules in {role} alone."
            fix = "Make evaluation_recipe equal to training_recipe, or gate the run with tolerance."
            setting = resolved.get("precision.recipe")
            yield Finding("reason", setting, problem, fix, ARITHMETIC)
