"""Why Megatron's own kernels on both sides cannot be bitwise, for `certify check`."""

from collections.abc import Iterator

from certify.core.resolved import ARITHMETIC, OUR_KERNELS, Finding, Kind, Resolved, must_set
from certify.core.schema import ROLES
from certify.core.spec import ModelSpec
from certify.core.wording import spelt

MEGATRON = "measured on megatron-core 0.21.0"
MEGATRON_TE = f"{MEGATRON} with Transformer Engine 2.18.0, on Hopper"
ZERO_KL = "NeMo RL pull request 3208, and the recipes that reach zero with it"
LATER_ZERO_KL = "NeMo RL after pull request 3208, zero_train_gen_mismatch.py"
# The options that both sides must share.
MATCHED = {
    "attention_backend": LATER_ZERO_KL,
    "batch_invariant_backend": LATER_ZERO_KL,
    "batch_invariant_collective": LATER_ZERO_KL,
    "flash_attention_version": LATER_ZERO_KL,
    "fp32_residual_connection": ARITHMETIC,
}


def rules(resolved: Resolved, experts: bool, spec: ModelSpec | None) -> list[Finding]:
    return [
        *_layout(resolved),
        *resolved.engine_rules(),
        *_options(resolved),
        *_kernels(resolved, experts, spec),
    ]


def _knows_peer(resolved: Resolved) -> bool:
    """Whether each side's invariant mode is told the other's TP, as a config's is by default."""
    sides = [resolved.config.side(role) for role in ROLES]
    return all(
        side.stack == "native"
        and side.options.get("batch_invariant_peer_tp_size", peer.layout.tp) == peer.layout.tp
        for side, peer in zip(sides, reversed(sides), strict=True)
    )


def _layout(resolved: Resolved) -> Iterator[Finding]:
    for name in ["layout.etp"] if _knows_peer(resolved) else ["layout.tp", "layout.etp"]:
        what = "Tensor parallelism splits sums differently"
        yield from resolved.unequal(name, "reason", what, MEGATRON)
    what = "Megatron does not promise equal bits across expert-parallel sizes"
    yield from resolved.unequal("layout.ep", "caution", what, ZERO_KL)


def _options(resolved: Resolved) -> Iterator[Finding]:
    """Where only one side sets an option, the other's default may still be the same."""
    for name in dict.fromkeys([*MATCHED, "apply_rope_fusion", *resolved.overridden_options()]):
        generation, training = (resolved.get(f"{role}.options.{name}") for role in ROLES)
        if generation.value != training.value:
            unset = None in (generation.value, training.value)
            kind: Kind = "caution" if unset or name not in MATCHED else "reason"
            problem = (
                f"Generation has {spelt(generation.value)}, and training {spelt(training.value)}."
            )
            yield must_set(kind, generation, problem, training.value, MATCHED.get(name, ""))


def _kernels(resolved: Resolved, experts: bool, spec: ModelSpec | None) -> Iterator[Finding]:
    config = resolved.config
    # Without a recipe, the harness's own defaults for `native` apply.
    ours = not resolved.is_recipe and config.generation.stack == "native"
    layers = resolved.get("generation.options.transformer_impl", ours and "inference_optimized")
    optimised = layers.value == "inference_optimized"
    router = resolved.settings.get("training.router") or resolved.get("precision.router")
    if experts and router.value != "fp32":
        problem = "Megatron's batch-invariant sequence routes in float32."
        yield must_set("reason" if optimised else "caution", router, problem, "fp32", ZERO_KL)
    if optimised and experts:
        gated = not spec or spec.gated
        name = "bias_activation_fusion" if gated else "use_fused_weighted_squared_relu"
        fusion = resolved.get(f"training.options.{name}", ours)
        if not fusion.value:
            problem = (
                "Generation's experts round the weighted activation once, and training's twice."
            )
            yield must_set("reason", fusion, problem, True, MEGATRON_TE)
        if gated:
            problem = "In 0.21.0, SwiGLU is g * sigmoid(g) in training, and g / (1 + exp(-g)) here."
            fix = f"Use a release that matches them, or {OUR_KERNELS}."
            yield Finding("caution", layers, problem, fix, MEGATRON_TE)
    if config.generation.stack != "native":
        return
    backend = resolved.get("generation.options.batch_invariant_backend", "te_native")
    workspace = resolved.get("generation.options.env.CUBLAS_WORKSPACE_CONFIG")
    if optimised and backend.value == "te_native" and workspace.value != ":0:0":
        problem = "The inference layers' torch.matmul varies with the row count, under te_native."
        yield must_set("reason", workspace, problem, ":0:0", MEGATRON_TE)
    if (cache := resolved.get("generation.options.enable_prefix_caching")).value:
        problem = "The recipes that reach zero have no prefix cache."
        yield must_set("caution", cache, problem, False, ZERO_KL)
    if spec and spec.mamba:
        yield from _mamba_tiles(resolved)


def _mamba_tiles(resolved: Resolved) -> Iterator[Finding]:
    """Training runs mamba-ssm's scan, and generation Megatron's copy of it with pinned tiles."""
    pinned, cached = (
        resolved.get(f"training.options.env.{name}")
        for name in ("MAMBA_DETERMINISTIC", "TRITON_CACHE_AUTOTUNING")
    )
    if str(pinned.value).startswith("1") and cached.value != "1":
        problem = "MAMBA_DETERMINISTIC alone gives training's scan a tile that generation's lacks."
        yield must_set("reason", cached, problem, "1", MEGATRON_TE)
    else:
        problem = "Training's scan picks its tile by timing, and only one has generation's bits."
        fix = f"Run certify on the job's node with {cached.key}=1, and keep that Triton cache."
        yield Finding("caution", cached, problem, fix, MEGATRON_TE)
