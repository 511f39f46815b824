"""Why the two sides of a config or a recipe cannot be bitwise. No rule loads a model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from certify.config.resolved import Finding, Kind, Resolved, Setting
from certify.core.errors import UsageError
from certify.core.schema import ROLES, Role
from certify.frameworks.nemo_rl import sources
from certify.frameworks.nemo_rl.asynchrony import without_lag
from certify.frameworks.nemo_rl.draft import spelt
from certify.inputs.experts import has_experts, is_nemotron
from certify.precision.recipe import Recipe, locate_recipe

OUR_KERNELS = (
    "use certify's kernels on both sides: generation.stack=invariant training.stack=invariant"
)
# Their scales are shared between rows.
ACROSS_ROWS = ("delayed", "tensorwise", "nvfp4")
PREFERRED = [("router", "fp32"), ("layout.tp", 1)]  # By the recipes that reach zero.
# Megatron's options that both sides must share.
MATCHED = {
    "attention_backend": sources.LATER_ZERO_KL,
    "batch_invariant_backend": sources.LATER_ZERO_KL,
    "batch_invariant_collective": sources.LATER_ZERO_KL,
    "flash_attention_version": sources.LATER_ZERO_KL,
    "fp32_residual_connection": sources.ARITHMETIC,
}


def apply_rules(resolved: Resolved) -> list[Finding]:
    rules = [_stacks, _precision, _precision_file, unprocessed_logprobs, _loop]
    sides = [resolved.config.side(role) for role in ROLES]
    if all(side.engine == "megatron" and side.stack != "invariant" for side in sides):
        rules += [_megatron_layout, _megatron_options, _megatron_kernels]
    return [finding for rule in rules for finding in rule(resolved)]


def unprocessed_logprobs(resolved: Resolved) -> Iterator[Finding]:
    mode = _get(resolved, "generation.logprobs_mode")
    if mode.value == "raw_logprobs" and resolved.config.sampling.processes:
        problem = "Generation reports raw logprobs, and the trainer processed ones."
        fix = "Sample with temperature 1, top_p 1 and no top_k"
        if "zero_train_gen_mismatch" not in mode.place:
            fix += f", or set {mode.key}=processed_logprobs"
        yield Finding("reason", mode, problem, f"{fix}.", sources.LOGPROBS)


def _get(resolved: Resolved, name: str, default: Any = None) -> Setting:
    return resolved.settings.get(name) or Setting(default, _key(resolved, name))


def _key(resolved: Resolved, name: str) -> str:
    """How to set one of Megatron's options that is not set yet."""
    role, _, option = name.partition(".options.")
    if not (resolved.is_recipe and option):
        return name
    own = role == "generation" and (not option.startswith("env.") or _own_variables(resolved))
    section = "generation.mcore_generation_config" if own else "megatron_cfg"
    return f"policy.{section}.{option.replace('env.', 'env_vars.', 1)}"


def _own_variables(resolved: Resolved) -> bool:
    """Whether generation has a map of its own. A new one would replace training's."""
    generation, training = (
        {it.place for name, it in resolved.settings.items() if name.startswith(prefix)}
        for prefix in ("generation.options.env.", "training.options.env.")
    )
    return generation != training


def _set(kind: Kind, setting: Setting, problem: str, value: Any, source: str) -> Finding:
    return Finding(kind, setting, problem, f"Set {setting.key}={spelt(value)}.", source)


def _unequal(
    resolved: Resolved, name: str, kind: Kind, what: str, source: str
) -> Iterator[Finding]:
    generation, training = (resolved.settings.get(f"{role}.{name}") for role in ROLES)
    if generation and training and generation.value != training.value:
        both = f"generation has {spelt(generation.value)}, and training {spelt(training.value)}"
        # Training should change if generation has the better value, or no key of its own.
        keep = (name, generation.value) in PREFERRED or generation.key == training.key
        wrong, right = (training, generation) if keep else (generation, training)
        yield _set(kind, wrong, f"{what}: {both}.", right.value, source)


def _stacks(resolved: Resolved) -> Iterator[Finding]:
    generation, training = resolved.config.generation, resolved.config.training
    if generation.stack == training.stack == "invariant":
        yield from _replaced_kernels(resolved)
        return
    fix = f"To match them, {OUR_KERNELS}."
    # NeMo RL's main branch has no switch for Megatron's own invariant mode.
    if generation.engine == training.engine == "megatron" and not resolved.is_recipe:
        fix = f"Set stack=native on both sides, or {OUR_KERNELS}."
    stock: list[Role] = [role for role in ROLES if resolved.config.side(role).stack == "stock"]
    if stock:
        problem = f"The stock kernels of {' and '.join(stock)} change their sums with the batch."
        setting = replace(_get(resolved, f"{stock[0]}.stack"), key=f"{stock[0]}.stack")
        yield Finding("reason", setting, problem, fix, sources.STOCK)
    if generation.engine != training.engine:
        problem = f"The kernels of {generation.engine} and {training.engine} round differently."
        setting = _get(resolved, "generation.engine")
        yield Finding("reason", setting, problem, fix, sources.ACROSS_ENGINES)
    elif generation.stack != training.stack and not stock:
        problem = f"The {generation.stack} and {training.stack} stacks are different kernels."
        yield Finding("reason", _get(resolved, "generation.stack"), problem, fix, sources.MEGATRON)


def _replaced_kernels(resolved: Resolved) -> Iterator[Finding]:
    kernels = {role: resolved.config.side(role).kernels for role in ROLES}
    for operator in dict(kernels["generation"].items() ^ kernels["training"].items()):
        role = "generation" if operator in kernels["generation"] else "training"
        problem = f"The sides use different {operator} kernels, which must round alike."
        setting = _get(resolved, f"{role}.kernels.{operator}")
        yield Finding("caution", setting, problem, "`certify run` shows whether they do.")


def _precision(resolved: Resolved) -> Iterator[Finding]:
    for name, what in {
        "dtype": "The dtypes differ",
        "router": "The routers' dtypes differ, which can flip the choice of experts",
        "recipe": "The precision files differ",
        "first_layers_bf16": "Different layers stay in BF16",
        "last_layers_bf16": "Different layers stay in BF16",
    }.items():
        yield from _unequal(resolved, name, "reason", what, sources.ARITHMETIC)
    fp8 = [_get(resolved, f"{role}.fp8") for role in ROLES]
    quantised = [setting for setting in fp8 if setting.value]
    if fp8[0].value != fp8[1].value:
        problem = (
            f"FP8 is {fp8[0].value or 'off'} in generation, {fp8[1].value or 'off'} in training."
        )
        fix = "Use one format on both sides, or none."
        yield Finding("reason", _as_written(quantised[0]), problem, fix, sources.ARITHMETIC)
    for setting in quantised[-1:]:
        if setting.value in ACROSS_ROWS:
            problem = "This format's scales depend on the other rows of a batch."
            fix = f"Use mxfp8 or BF16, not {setting.value}."
            yield Finding("reason", _as_written(setting), problem, fix, sources.ARITHMETIC)
    cache = _get(resolved, "generation.options.kv_cache_dtype")
    if str(cache.value).startswith(("fp8", "nvfp4", "int")):
        problem = "Generation rounds its cached keys and values, and training does not."
        yield _set("reason", cache, problem, "auto", sources.ARITHMETIC)
    if (state := _get(resolved, "generation.mamba_state", "float32")).value != "float32":
        problem = "Generation rounds Mamba's state at each step, and training's scan does not."
        yield _set("reason", state, problem, "float32", sources.ARITHMETIC)


def _precision_file(resolved: Resolved) -> Iterator[Finding]:
    if (file := resolved.config.precision.recipe) is None:
        return
    with suppress(UsageError):  # That is reported as a refusal.
        for matcher, role in Recipe(locate_recipe(file)).one_sided():
            problem = f"Its matcher {matcher} quantises modules in {role} alone."
            fix = "Make evaluation_recipe equal to training_recipe, or gate the run with tolerance."
            setting = _get(resolved, "precision.recipe")
            yield Finding("reason", setting, problem, fix, sources.ARITHMETIC)


def _as_written(fp8: Setting) -> Setting:
    """The setting holds the format, but its key is only a switch."""
    return replace(fp8, value=True if fp8.key.endswith(".enabled") else "fp8")


def _loop(resolved: Resolved) -> Iterator[Finding]:
    if (setting := _get(resolved, "asynchronous")).value:
        problem = "Asynchronous training scores tokens that older weights generated."
        yield Finding("reason", setting, problem, without_lag(setting), sources.ASYNCHRONOUS)
    if (setting := _get(resolved, "force_on_policy_ratio")).value:
        problem = "The trainer may skip scoring, and then `certify diff` has nothing to compare."
        yield _set("caution", setting, problem, False, sources.BACK_ENDS)
    if (setting := _get(resolved, "training.layout.cp", 1)).value != 1:
        problem = "Context parallelism splits attention's sums in training alone."
        yield _set("reason", setting, problem, 1, sources.LATER_ZERO_KL)


def _knows_peer(resolved: Resolved) -> bool:
    """Whether each side's invariant mode is told the other's TP, as a config's is by default."""
    sides = [resolved.config.side(role) for role in ROLES]
    return all(
        side.stack == "native"
        and side.options.get("batch_invariant_peer_tp_size", peer.layout.tp) == peer.layout.tp
        for side, peer in zip(sides, reversed(sides), strict=True)
    )


def _megatron_layout(resolved: Resolved) -> Iterator[Finding]:
    for name in ["layout.etp"] if _knows_peer(resolved) else ["layout.tp", "layout.etp"]:
        what = "Tensor parallelism splits sums differently"
        yield from _unequal(resolved, name, "reason", what, sources.MEGATRON)
    what = "Megatron does not promise equal bits across expert-parallel sizes"
    yield from _unequal(resolved, "layout.ep", "caution", what, sources.ZERO_KL)
    if not resolved.is_recipe:
        return
    for name in "sequence_packing", "fused_linear_logprobs":
        if (setting := _get(resolved, f"training.{name}")).value:
            problem = "With this, scoring takes another log-softmax than generation's."
            yield _set("reason", setting, problem, False, sources.LATER_ZERO_KL)
    colocated = _get(resolved, "generation.colocated")
    if colocated.value and not _get(resolved, "generation.shares_model").value:
        problem = "Older versions reuse the training model, and ignore generation's model settings."
        yield _set("caution", colocated, problem, False, sources.GENERATION)
    if resolved.config.training.stack == "native":
        problem = "Later versions refuse this in batch-invariant mode, and refuse Hopper too."
        for setting, value in (colocated, False), (_get(resolved, "training.layout.tp"), 1):
            if setting.value != value:
                yield _set("caution", setting, problem, value, sources.LATER_ZERO_KL)


def _megatron_options(resolved: Resolved) -> Iterator[Finding]:
    """Where only one side sets an option, the other's default may still be the same."""
    overridden = [name for name, it in resolved.settings.items() if ".model_overrides." in it.key]
    doubtful = ["apply_rope_fusion", *(name.partition(".options.")[2] for name in overridden)]
    for name in dict.fromkeys([*MATCHED, *doubtful]):
        generation, training = (_get(resolved, f"{role}.options.{name}") for role in ROLES)
        if generation.value != training.value:
            unset = None in (generation.value, training.value)
            kind: Kind = "caution" if unset or name not in MATCHED else "reason"
            problem = (
                f"Generation has {spelt(generation.value)}, and training {spelt(training.value)}."
            )
            yield _set(kind, generation, problem, training.value, MATCHED.get(name, ""))


def _megatron_kernels(resolved: Resolved) -> Iterator[Finding]:
    config = resolved.config
    experts, nemotron = has_experts(config), is_nemotron(config)
    # Without a recipe, the harness's own defaults for `native` apply.
    ours = not resolved.is_recipe and config.generation.stack == "native"
    layers = _get(resolved, "generation.options.transformer_impl", ours and "inference_optimized")
    optimised = layers.value == "inference_optimized"
    router = resolved.settings.get("training.router") or _get(resolved, "precision.router")
    if experts and router.value != "fp32":
        problem = "Megatron's batch-invariant sequence routes in float32."
        yield _set("reason" if optimised else "caution", router, problem, "fp32", sources.ZERO_KL)
    if optimised and experts:
        name = "use_fused_weighted_squared_relu" if nemotron else "bias_activation_fusion"
        fusion = _get(resolved, f"training.options.{name}", ours)
        if not fusion.value:
            problem = (
                "Generation's experts round the weighted activation once, and training's twice."
            )
            yield _set("reason", fusion, problem, True, sources.MEGATRON_TE)
        if not nemotron:
            problem = "In 0.21.0, SwiGLU is g * sigmoid(g) in training, and g / (1 + exp(-g)) here."
            fix = f"Use a release that matches them, or {OUR_KERNELS}."
            yield Finding("caution", layers, problem, fix, sources.MEGATRON_TE)
    if config.generation.stack != "native":
        return
    backend = _get(resolved, "generation.options.batch_invariant_backend", "te_native")
    workspace = _get(resolved, "generation.options.env.CUBLAS_WORKSPACE_CONFIG")
    if optimised and backend.value == "te_native" and workspace.value != ":0:0":
        problem = "The inference layers' torch.matmul varies with the row count, under te_native."
        yield _set("reason", workspace, problem, ":0:0", sources.MEGATRON_TE)
    if (cache := _get(resolved, "generation.options.enable_prefix_caching")).value:
        problem = "The recipes that reach zero have no prefix cache."
        yield _set("caution", cache, problem, False, sources.ZERO_KL)
    if nemotron:
        yield from _mamba_tiles(resolved)


def _mamba_tiles(resolved: Resolved) -> Iterator[Finding]:
    """Training runs mamba-ssm's scan, and generation Megatron's copy of it with pinned tiles."""
    pinned, cached = (
        _get(resolved, f"training.options.env.{name}")
        for name in ("MAMBA_DETERMINISTIC", "TRITON_CACHE_AUTOTUNING")
    )
    if str(pinned.value).startswith("1") and cached.value != "1":
        problem = "MAMBA_DETERMINISTIC alone gives training's scan a tile that generation's lacks."
        yield _set("reason", cached, problem, "1", sources.MEGATRON_TE)
    else:
        problem = "Training's scan picks its tile by timing, and only one has generation's bits."
        fix = f"Run certify on the job's node with {cached.key}=1, and keep that Triton cache."
        yield Finding("caution", cached, problem, fix, sources.MEGATRON_TE)
