"""What `engine: megatron` can run."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib import metadata

from certify.core.wording import suggestion
from certify.protocol import Capabilities, Setup, UsageError
from harnesses.limits.declared import declared_fields
from harnesses.limits.megatron_model import check_blocks, check_layout
from harnesses.limits.releases import TESTED, installed

CAPABILITIES = Capabilities(
    stacks=("invariant", "native", "stock"),
    placements=("dedicated", "colocated"),
    parallelism=("tp", "pp", "ep", "etp", "dp", "sequence_parallel", "cp"),
    recipes=True,
    router_replay=True,
    updates=True,
    timing=True,
)
PAD_EXPERTS = "moe_pad_experts_for_cuda_graph_inference"
GRAPH_SETTINGS = (
    "cuda_graph_impl",
    "cuda_graph_warmup_steps",
    "inference_cuda_graph_scope",
    "inference_rng_tracker",
)
# The other settings of a model choose kernels, and the invariant stack replaces those.
INVARIANT_SETTINGS = (
    *GRAPH_SETTINGS,
    PAD_EXPERTS,
    "moe_grouped_gemm",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "transformer_impl",
)
UNSUPPORTED = {
    "virtual_pipeline_model_parallel_size": "Interleaved pipelines are not supported",
    "num_speculative_tokens": "Speculative decoding is not supported",
    "disaggregation_role": "Disaggregated serving is not supported",
    "disaggregation_shards": "Disaggregated serving is not supported",
    "start_suspended": "certify suspends the engine only around a refit",
    "sampling_backend": "certify samples by itself, with keyed noise",
    "lr": "The learning rate is grpo.learning_rate",
}
# A side's configs: each one's class, and then its base class, by module under megatron.core.
MODEL = {
    "transformer.transformer_config": "TransformerConfig",
    "model_parallel_config": "ModelParallelConfig",
}
SECTIONS = {
    "generation": {"model": MODEL, "inference": {"inference.config": "InferenceConfig"}},
    "training": {
        "model": MODEL,
        "ddp": {"distributed.distributed_data_parallel_config": "DistributedDataParallelConfig"},
        "optimizer": {"optimizer.optimizer_config": "OptimizerConfig"},
    },
}


def capabilities(setup: Setup) -> Capabilities:
    own_sampler = setup.role == "generation" and setup.side.stack != "invariant"
    return replace(CAPABILITIES, top_k_with_top_p=not own_sampler)


def version() -> str:
    try:
        return installed("megatron-core")
    except metadata.PackageNotFoundError:
        raise UsageError(
            "engine=megatron needs megatron-core, which is not installed here. With Python 3.12 "
            f"or later, run: pip install megatron-core=={TESTED['megatron-core'][-1]}"
        ) from None


def check_generates() -> None:
    """Older releases lay out their dynamic engine's requests and caches otherwise."""
    if "gc_mode" not in declared_fields("megatron.core.inference.config", "InferenceConfig"):
        raise UsageError(
            f"megatron-core {version()} can only train here: its InferenceConfig has no gc_mode, "
            "so its dynamic engine is not one that certify knows. Generate with another engine, "
            f"or install megatron-core {TESTED['megatron-core'][-1]}."
        )


def check_installed(setup: Setup) -> None:
    version()
    if setup.role == "generation":
        check_generates()


def check_settings(setup: Setup) -> None:
    role, side = setup.role, setup.side
    invariant = side.stack == "invariant"
    for key in side.engine_options:
        where = f"{role}.options.{key}"
        if key in UNSUPPORTED:
            raise UsageError(f"{UNSUPPORTED[key]}. Remove {where}.")
        if key == "logprobs_mode" and invariant:
            raise UsageError(
                f"Under stack=invariant, logprobs come from our kernel. Remove {where}."
            )
        if key == "recompute_granularity" and setup.config.router_replay:
            raise UsageError(f"router_replay does not reach recomputed layers. Remove {where}.")
    if invariant and _is_optimised(setup):
        raise UsageError(f"{role}.options.transformer_impl=inference_optimized needs stack=native.")
    if not invariant and (others := sorted(set(side.kernels) - {"attention"})):
        raise UsageError(
            f"{role}.kernels.{others[0]} needs {role}.stack=invariant. Under {side.stack}, only "
            "attention can be replaced."
        )


def check_names(setup: Setup, names: Mapping[str, Collection[str]], fixed: Collection[str]) -> None:
    """`names` has the fields of each of `SECTIONS`, and `fixed` those that the harness sets."""
    invariant = setup.side.stack == "invariant"
    for key in setup.side.engine_options:
        where, owners = f"{setup.role}.options.{key}", [it for it in names if key in names[it]]
        if key in fixed or key == "batch_invariant_mode":
            raise UsageError(f"{where} follows from model, layout, precision and stack. Set those.")
        if not owners:
            kinds = " or ".join(next(iter(it.values())) for it in SECTIONS[setup.role].values())
            hint = suggestion(key, set().union(*names.values())) or " Remove it."
            raise UsageError(f"{where} is no setting of Megatron's {kinds}.{hint}")
        if owners == ["model"] and invariant and key not in INVARIANT_SETTINGS:
            raise UsageError(
                f"{where} would be ignored under stack=invariant, which has its own kernels. "
                "Remove it, or use stack=native or stock."
            )


def option_names(role: str) -> dict[str, set[str]]:
    return {
        name: set().union(*(declared_fields(f"megatron.core.{at}", it) for at, it in kinds.items()))
        for name, kinds in SECTIONS[role].items()
    }


def foresee_options(setup: Setup) -> None:
    """What the harness refuses once Megatron is imported."""
    if setup.side.engine_options and all((names := option_names(setup.role)).values()):
        check_names(setup, names, [it for it in names["model"] if it.endswith("_parallel_size")])


def check_model(setup: Setup) -> None:
    check_blocks(setup)
    check_layout(setup)
    role, layout = setup.role, setup.side.layout
    if layout.tp == 1 or layout.sequence_parallel or setup.side.stack == "invariant":
        return
    # Megatron asserts these only as it builds or runs the model.
    if _is_optimised(setup) or (role == "training" and setup.model.spec.moe):
        what = "inference_optimized layers" if _is_optimised(setup) else "experts in training"
        raise UsageError(
            f"Megatron's {what} need sequence parallelism at {role}.layout.tp={layout.tp}. "
            f"Set {role}.layout.sequence_parallel=true."
        )


def check_cpu(setup: Setup) -> None:
    """What the harness refuses on a CPU, where it looks for the libraries themselves."""
    role, side = setup.role, setup.side
    usual = "transformer_engine" if side.stack == "native" else "local"
    if side.options.get("transformer_impl", usual) != "local":
        raise UsageError(
            f"{role}.stack={side.stack} with these layers needs Transformer Engine and a GPU. On a "
            f"CPU, use {role}.stack=invariant with transformer_impl=local."
        )
    if side.options.get("cuda_graph_impl") == "local":
        raise UsageError(f"{role}.options.cuda_graph_impl is only for generation on a GPU.")
    own = side.stack == "stock" and (role == "generation" or side.layout.cp > 1)
    flash = side.stack == "native" or own
    if flash and not side.kernels:
        raise UsageError(
            f"{role}.stack={side.stack} needs FlashAttention and a GPU. On a CPU, name our "
            f"attention: {role}.kernels.attention=harnesses.kernels:attention"
        )


def _is_optimised(setup: Setup) -> bool:
    usual = (setup.role, setup.side.stack) == ("generation", "native") and "inference_optimized"
    return setup.side.options.get("transformer_impl", usual) == "inference_optimized"
