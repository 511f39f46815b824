"""What `engine: vllm` can run."""

import sys
from collections.abc import Collection
from importlib import metadata
from typing import Any

from certify.core.spec import LatentAttention
from certify.core.wording import suggestion
from certify.protocol import Capabilities, Setup, UsageError
from harnesses.limits import unknown
from harnesses.limits.declared import declared_fields
from harnesses.limits.layouts import check_layout
from harnesses.limits.models import check_invariant, check_tensor_parallel
from harnesses.limits.releases import installed
from harnesses.vllm import plugin

CAPABILITIES = Capabilities(
    stacks=("invariant", "native", "stock"),
    roles=("generation",),
    dtypes=("bf16", "fp16", "fp32"),
    parallelism=("tp", "pp", "ep", "etp"),
    recipes=True,
    router_replay=True,
    updates=True,
    timing=True,
)
# Of `ModelSpec.needs`, under `invariant`.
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
NEUTRAL = {
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_p": 0.0,
}
OPT_OUT = "Set {key}=vllm, and start the job's vLLM with it too."
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1"}
# Engine arguments that the config sets another way.
SET_ELSEWHERE = {
    "model": "model.name",
    "hf_overrides": "a model folder with that config.json",
    "hf_config_path": "a model folder with that config.json",
    "revision": "a model folder with that revision",
    "model_weights": "model.name",
    "dtype": "precision.dtype",
    "seed": "sampling.seed",
    "tensor_parallel_size": "generation.layout.tp",
    "pipeline_parallel_size": "generation.layout.pp",
    "enable_expert_parallel": "generation.layout.ep",
}
# Under these, a pass's rows are not the requests' tokens, or the weights not the checkpoint's.
UNSUPPORTED = (
    "data_parallel",
    "decode_context_parallel",
    "prefill_context_parallel",
    "spec",
    "quantization",
    "enable_lora",
    "enable_eplb",
    "enable_dbo",
    "enable_batch_sharded_sampling",
    "kv_transfer",
    "tokenizer",
)
# These change the logits in generation alone, or only for the requests that ask.
ALTER_LOGITS = ("logits_processors", "masked_token_ids", "watermark_config")
FIXED: dict[str, Any] = {
    "load_format": "certify",
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "uni",
    "disable_log_stats": True,
}
# The values that the plugin takes, of the options that choose among vLLM's kernels.
UNDER_THE_PLUGIN = {
    "attention_backend": ("CUSTOM",),
    "moe_backend": ("auto", "triton"),
    "linear_backend": ("auto",),
    "kv_cache_dtype": ("auto",),
}


def version() -> str:
    try:
        return installed("vllm")
    except metadata.PackageNotFoundError:
        raise UsageError(
            f"vLLM is not installed for {sys.executable}. Run pip install vllm, or set "
            "generation.python to an interpreter that has it."
        ) from None


def check_installed(setup: Setup) -> None:
    version()


def fixed_environment(setup: Setup, on_cpu: bool) -> dict[str, str]:
    fixed = PRIVATE | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_BATCH_INVARIANT": str(int(setup.side.stack == "native")),
        # Pipeline stages read the last one's results by these ids.
        "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": str(int(setup.side.layout.pp > 1)),
        plugin.CPU: str(int(on_cpu)),
        plugin.INVARIANT: "0",  # The harness installs the config's kernels itself.
        plugin.ROW_SLICES: "",
        plugin.EXPERT_SLICES: "",
    }
    given = setup.side.environment
    for name, value in fixed.items():
        if given.get(name, value) != value:
            raise UsageError(
                f"generation.options.env.{name}={given[name]} would be ignored: certify sets it, "
                f"with generation.stack={setup.side.stack}. Remove it."
            )
    return fixed


def check_settings(setup: Setup) -> None:
    side, options = setup.side, setup.side.engine_options
    if side.kernels and side.stack != "invariant":
        raise UsageError(f"generation.kernels needs stack=invariant, not {side.stack}.")
    fixed_environment(setup, on_cpu=side.environment.get(plugin.CPU) == "1")
    fixed = FIXED | ({"distributed_executor_backend": None} if side.layout.ranks > 1 else {})
    for key, value in options.items():
        setting = f"generation.options.{key}"
        if key in SET_ELSEWHERE and value is not None:
            raise UsageError(f"{setting} would be ignored. Use {SET_ELSEWHERE[key]}.")
        if value != fixed.get(key, value):
            raise UsageError(f"{setting} would be ignored: certify has to set it. Remove it.")
        if key.startswith(UNSUPPORTED) and value not in (None, False):
            raise UsageError(f"{setting} is not supported with engine=vllm. Remove it.")
        if key in ALTER_LOGITS and value:
            raise UsageError(
                f"{setting} changes what generation samples from, and no trainer follows it. "
                "Remove it, here and in the job."
            )
    if (mode := options.get("logprobs_mode", LOGPROBS_MODES[0])) not in LOGPROBS_MODES:
        raise UsageError(
            f"generation.options.logprobs_mode={mode} returns no logprobs. "
            f"Use {' or '.join(LOGPROBS_MODES)}."
        )


def check_names(options: Collection[str], known: Collection[str]) -> None:
    for key in options:
        if key not in known:
            hint = suggestion(key, known) or " Use the names of vllm.EngineArgs."
            raise UsageError(f"generation.options.{key} is no setting of vLLM.{hint}")


def option_names() -> frozenset[str]:
    return declared_fields("vllm.engine.arg_utils", "EngineArgs")


def foresee_options(setup: Setup) -> None:
    """What the harness and the plugin refuse once vLLM is imported."""
    options = setup.side.engine_options
    if options and (known := option_names()):
        check_names(options, known)
    if setup.side.stack != "invariant":
        return
    chosen = [key for key, it in UNDER_THE_PLUGIN.items() if options.get(key) not in (None, *it)]
    compilation = options.get("compilation_config")
    if isinstance(compilation, dict) and compilation.get("mode"):
        chosen.append("compilation_config.mode")
    if chosen:
        raise UsageError(
            f"generation.options.{chosen[0]} is not supported under stack=invariant, which brings "
            "its own kernels. Leave it unset."
        )


def check_model(setup: Setup) -> None:
    side, spec = setup.side, setup.model.spec
    if not spec.has_blocks:
        return _check_unknown(setup)
    check_layout(setup, "vLLM")
    if side.stack == "invariant":
        check_invariant(spec, COVERS)
        check_tensor_parallel("generation.layout.tp", side.layout.tp, spec)
        if spec.recurrent and side.options.get("enable_prefix_caching"):
            raise UsageError(
                "The invariant stack for vLLM does not cover cached prefixes of a hybrid. Set "
                "generation.options.enable_prefix_caching=false."
            )
        if spec.blocks(LatentAttention) and setup.config.precision.dtype == "fp16":
            raise UsageError(
                "In float16, vLLM scales the residual stream of a model with latent attention, and "
                "no trainer does. Use precision.dtype=bf16."
            )
    elif spec.recurrent and side.stack == "native":
        raise UsageError(
            f"{setup.model.name} is a hybrid, which vLLM's batch-invariant mode refuses. "
            "Use generation.stack=invariant or stock."
        )
    elif spec.moe and setup.config.precision.router == "fp64":
        raise UsageError("vLLM has no float64 router. Use precision.router=fp32.")


def check_graphs(setup: Setup) -> None:
    spec = setup.model.spec
    loops = "linear" in setup.side.kernels and "grouped_linear" not in setup.side.kernels
    if loops and (spec.moe or spec.blocks(LatentAttention)):
        raise UsageError(
            "generation.kernels.linear runs once for each expert or latent head, which a CUDA "
            "graph cannot capture. Set generation.options.enforce_eager=true."
        )


def check_cpu(setup: Setup) -> None:
    if setup.side.stack == "native":
        raise UsageError(
            "generation.stack=native is vLLM's batch-invariant mode, which needs a GPU. "
            "On a CPU, use invariant or stock."
        )
    stock, dtype = setup.side.stack == "stock", setup.config.precision.dtype
    if stock and setup.model.spec.delta and dtype != "bf16":
        raise UsageError(
            "On a CPU, vLLM has the delta rule only in BF16. Use precision.dtype=bf16."
        )
    if setup.side.layout.ep > 1 and stock:
        raise UsageError(
            "vLLM's own experts have no expert parallelism on a CPU. Use "
            "generation.layout.etp instead of ep, or generation.stack=invariant."
        )


def _check_unknown(setup: Setup) -> None:
    """vLLM checks the sizes itself."""
    unknown.check_settings(setup)
    if setup.config.steps:
        raise UsageError(
            f"steps={setup.config.steps} needs a refit, and certify cannot find the tensors of "
            f"{setup.model.spec.undescribed[0]} in vLLM's model to check one. Set steps=0, or "
            "generation.engine=transformers."
        )
    layout = setup.side.layout
    if layout.ep * layout.etp > 1 and sorted((layout.ep, layout.etp)) != [1, layout.tp]:
        raise UsageError(
            "vLLM spreads experts over its tensor-parallel ranks. Set either generation.layout.ep "
            f"or etp to tp={layout.tp}, and the other to 1."
        )
