"""What `engine: transformers` can run."""

from importlib import metadata
from typing import Any

from packaging.version import Version

from certify.protocol import Capabilities, Feature, Setup, UsageError
from harnesses.limits import adapters, unknown
from harnesses.limits.models import check_invariant

OLDEST = "5.5.3"
# What the job passes to `generate`, in place of generation_config.json. `certify` checks it.
PASSED_TO_GENERATE = "override_generation_config"
NEUTRAL = {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "guidance_scale": 1.0,
    "typical_p": 1.0,
    "min_p": 0.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "sequence_bias": None,
    "suppress_tokens": None,
    "top_h": None,
    "watermarking_config": None,
}
STOCK_OPTIONS = {
    "attn_implementation": ("sdpa", "eager", "flash_attention_2", "flash_attention_3"),
    "experts_implementation": ("grouped_mm", "batched_mm", "eager"),
}
# These need a cache that can be cut at any token, and layers that keep no other state.
FULL_ATTENTION_ONLY: frozenset[Feature] = frozenset(
    {"packing", "arrivals", "chunked_prefill", "prefix_cache", "preemption"}
)
# Of `ModelSpec.needs`.
COVERS = (
    "norms with an offset",
    "norms after blocks",
    "scaled embeddings",
    "scaled attention",
    "two RoPE tables",
    "attention sinks",
    "gated attention",
    "latent attention",
    "the delta rule",
    "GeGLU",
    "clamped SwiGLU",
    "biased experts",
    "a gated shared expert",
    "latent experts",
)
CAPABILITIES = Capabilities(
    stacks=("invariant", "stock"),
    dtypes=("bf16", "fp16", "fp32"),
    placements=("dedicated", "colocated"),
    features=FULL_ATTENTION_ONLY | {"batching", "gradients", "left_padding", "tied_routers"},
    recipes=True,
    router_replay=True,
    updates=True,
    timing=True,
    fused_linears=False,
    paged_cache=False,
    adapters=True,
)


def check_release(version: str) -> None:
    if Version(version) < Version(OLDEST):
        raise UsageError(f"Transformers is {version}. Install {OLDEST} or later.")


def check_installed(setup: Setup) -> None:
    adapters.check_installed(setup)
    try:
        check_release(metadata.version("transformers"))
    except metadata.PackageNotFoundError:
        raise UsageError(f"Transformers is not installed. Install {OLDEST} or later.") from None


def model_options(setup: Setup) -> dict[str, Any]:
    own = PASSED_TO_GENERATE if setup.role == "generation" else None
    return {key: value for key, value in setup.side.engine_options.items() if key != own}


def check_settings(setup: Setup) -> None:
    config, role, side = setup.config, setup.role, setup.side
    invariant, options = side.stack == "invariant", model_options(setup)
    if side.kernels and not invariant:
        raise UsageError(f"{role}.kernels needs {role}.stack=invariant, not {side.stack}.")
    if config.placement == "colocated" and options != config.training.engine_options:
        raise UsageError(
            "With placement=colocated both sides use one Transformers model, so "
            "generation.options would be ignored. Make them equal to training.options."
        )
    adapters.check_settings(setup)
    for key, value in options.items():
        if invariant or key not in STOCK_OPTIONS:
            raise UsageError(
                f"{role}.options.{key} would be ignored. Transformers takes env, and with "
                f"stack=stock also {' and '.join(STOCK_OPTIONS)}."
            )
        if value not in STOCK_OPTIONS[key]:
            valid = ", ".join(STOCK_OPTIONS[key])
            raise UsageError(f"{role}.options.{key}={value} is not known. Use {valid}.")


def check_model(setup: Setup) -> None:
    unknown.check_settings(setup)
    if setup.side.stack == "invariant":
        check_invariant(setup.model.spec, COVERS)
    elif setup.config.precision.router == "fp64" and setup.model.spec.moe:
        raise UsageError("Stock Transformers has no float64 router. Use precision.router=fp32.")


def foresee_options(setup: Setup) -> None:
    """`check_settings` knows them all."""


def check_cpu(setup: Setup) -> None:
    for key, value in model_options(setup).items():
        if str(value).startswith("flash_attention"):
            raise UsageError(f"{setup.role}.options.{key}={value} needs a GPU. On a CPU, use sdpa.")
