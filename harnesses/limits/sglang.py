"""What `engine: sglang` can run."""

import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from certify.core.spec import PROJECTIONS, ModelSpec
from certify.protocol import Capabilities, Setup, UsageError
from harnesses.limits.layouts import check_layout
from harnesses.limits.models import check_invariant
from harnesses.sglang import plugin

CAPABILITIES = Capabilities(
    stacks=("invariant", "native", "stock"),
    roles=("generation",),
    dtypes=("bf16", "fp16", "fp32"),
    parallelism=("tp", "ep", "etp"),
    router_replay=True,
    updates=True,
)
# Server arguments that the config sets another way.
SET_ELSEWHERE = {
    "model_path": "model.name",
    "json_model_override_args": "a model folder with that config.json",
    "revision": "a model folder with that revision",
    "device": "device",
    "dtype": "precision.dtype",
    "random_seed": "sampling.seed",
    "tp_size": "generation.layout.tp",
    "ep_size": "generation.layout.ep",
    "enable_deterministic_inference": "generation.stack=native",
}
# Under these, a pass's rows are not the requests' tokens, the weights are not the checkpoint's,
# or the scheduler has peers that certify does not start.
UNSUPPORTED = (
    "attn_cp_size",
    "attn_dp_size",
    "dcp_size",
    "disaggregation",
    "dist_init_addr",
    "dllm",
    "dp_size",
    "enable_dp_attention",
    "enable_eplb",
    "enable_lora",
    "enable_prefill_cp",
    "enable_two_batch_overlap",
    "enable_watermark",
    "lora",
    "moe_dp_size",
    "nnodes",
    "pp_size",
    "quantization",
    "speculative",
    "tokenizer",
)
FIXED: dict[str, Any] = {
    "load_format": "dummy",  # The harness fills the weights in place of the random ones.
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "host": "127.0.0.1",
    "nccl_port": 1,  # It is never bound. Without one, SGLang probes every interface for a port.
    "watchdog_timeout": 1e9,  # The watchdog would signal certify's own process.
    "soft_watchdog_timeout": None,
    "sleep_on_idle": False,
}
ATTENTION = "certify"
# The values that the plugin takes, besides none, of the arguments that choose SGLang's arithmetic.
UNDER_THE_PLUGIN: dict[str, tuple[Any, ...]] = {
    "attention_backend": (ATTENTION,),
    "prefill_attention_backend": (ATTENTION,),
    "decode_attention_backend": (ATTENTION,),
    "moe_runner_backend": ("auto", "triton"),
    "moe_a2a_backend": ("none",),
    "bf16_gemm_backend": ("auto",),
    "kv_cache_dtype": ("auto",),
    "model_impl": ("auto", "sglang"),
    "cuda_graph_backend_prefill": ("disabled",),
    **dict.fromkeys(("attn_cp_size", "attn_dp_size", "dcp_size", "moe_dp_size", "pp_size"), (1,)),
    **dict.fromkeys(
        """
        cpu_offload_gb dllm_algorithm enable_aiter_allreduce_fusion enable_amd_monokernel
        enable_attn_tp_input_scattered enable_deterministic_inference enable_eplb
        enable_fp32_lm_head enable_layernorm_sp enable_lora enable_mis enable_nvidia_megakernel
        enable_page_major_kv_layout enable_paged_experts enable_prefill_cp
        enable_quant_communications enable_torch_compile enable_two_batch_overlap
        enable_unified_memory enable_watermark ep_num_redundant_experts
        flashinfer_allreduce_fusion_backend is_embedding kt_weight_path lora_paths
        moe_dense_tp_size quantization rl_on_policy_target speculative_algorithm training_free_loop
        """.split(),  # noqa: SIM905
        (),
    ),
    "init_expert_location": ("trivial",),
    "disaggregation_mode": ("null",),
}


def version() -> str:
    try:
        return metadata.version("sglang")
    except metadata.PackageNotFoundError:
        raise UsageError(
            f"SGLang is not installed for {sys.executable}. Set generation.python to an "
            "interpreter that has SGLang and certify."
        ) from None


def check_installed(setup: Setup) -> None:
    version()


def fixed_environment(setup: Setup) -> dict[str, str]:
    # The harness installs the config's kernels itself.
    fixed = {plugin.INVARIANT: "0", plugin.ROW_SLICES: "", plugin.EXPERT_SLICES: ""}
    for name, value in setup.side.environment.items():
        if fixed.get(name, value) != value:
            raise UsageError(
                f"generation.options.env.{name}={value} would be ignored: certify sets it, "
                f"with generation.stack={setup.side.stack}. Remove it."
            )
    return fixed


def check_settings(setup: Setup) -> None:
    side = setup.side
    if side.kernels and side.stack != "invariant":
        raise UsageError(f"generation.kernels needs stack=invariant, not {side.stack}.")
    fixed_environment(setup)
    for key, value in side.engine_options.items():
        setting = f"generation.options.{key}"
        if key in SET_ELSEWHERE and value is not None:
            raise UsageError(f"{setting} would be ignored. Use {SET_ELSEWHERE[key]}.")
        if value != FIXED.get(key, value):
            raise UsageError(f"{setting} would be ignored: certify has to set it. Remove it.")
        idle = (None, False, 1) if key.endswith(("_size", "nnodes")) else (None, False)
        if key.startswith(UNSUPPORTED) and value not in idle:
            raise UsageError(f"{setting} is not supported with engine=sglang. Remove it.")
    if side.stack == "invariant":
        check_arguments(side.engine_options, "generation.options.")
    elif side.stack == "stock" and side.options.get("rl_on_policy_target"):
        raise UsageError(
            "generation.options.rl_on_policy_target turns on SGLang's deterministic mode. "
            "Use generation.stack=native."
        )


def check_arguments(arguments: Mapping[str, Any], prefix: str = "") -> None:
    """Of a server that is to run the invariant kernels."""
    for key, taken in UNDER_THE_PLUGIN.items():
        if (value := arguments.get(key)) and value not in taken:
            raise UsageError(
                f"The invariant stack for SGLang does not cover {prefix}{key}={value}. "
                "Leave it unset, or use SGLang's own kernels."
            )


def foresee_options(setup: Setup) -> None:
    """SGLang puts its arguments together when it is imported, so only a run knows their names."""


def check_spec(spec: ModelSpec, invariant: bool) -> None:
    spec.require_blocks("SGLang")
    if spec.mamba:
        raise UsageError("certify does not cover Mamba layers in SGLang. Use vLLM or Megatron.")
    if spec.needs:
        raise UsageError(f"certify does not cover {' and '.join(spec.needs)} in SGLang. Use vLLM.")
    if invariant:
        _check_invariant(spec)
    if spec.names.expert != PROJECTIONS or (spec.moe and spec.moe.shared):
        raise UsageError(
            "certify does not load a shared expert into SGLang, nor experts whose tensors have "
            "Mixtral's names. Use vLLM."
        )


def _check_invariant(spec: ModelSpec) -> None:
    check_invariant(spec)
    moe, rope = spec.moe, spec.rope
    gaps = {
        "sliding-window attention": spec.windows,
        "partial RoPE": rope is None or rope.fraction != 1,
        "a sigmoid router or a shared expert": moe and (moe.router != "softmax" or moe.shared),
    }
    for gap in (gap for gap, present in gaps.items() if present):
        raise UsageError(
            f"The invariant stack for SGLang does not cover {gap}. Use another engine."
        )


def check_model(setup: Setup) -> None:
    spec, invariant = setup.model.spec, setup.side.stack == "invariant"
    check_spec(spec, invariant)
    check_layout(setup, "SGLang")
    if spec.moe and not invariant and setup.config.precision.router == "fp64":
        raise UsageError("SGLang has no float64 router. Use precision.router=fp32.")


def check_cpu(setup: Setup) -> None:
    if setup.side.stack == "native":
        raise UsageError(
            "generation.stack=native is SGLang's deterministic mode, which needs a GPU. "
            "On a CPU, use invariant or stock."
        )
    if setup.side.layout.ep > 1 and setup.side.stack != "invariant":
        raise UsageError(
            "SGLang's own experts have no expert parallelism on a CPU. Use "
            "generation.layout.etp instead of ep, or generation.stack=invariant."
        )
