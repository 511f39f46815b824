"""`policy.generation.vllm_cfg` and `vllm_kwargs`."""

from dataclasses import replace

from certify.core.resolved import Setting
from certify.frameworks.nemo_rl.draft import SIZED, Draft
from certify.frameworks.nemo_rl.recipe import KeyReader

LAYOUT = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "expert_parallel_size": "ep",
}
ENGINE = ("enable_prefix_caching", "enforce_eager", "kv_cache_dtype", "logprobs_mode")
KERNELS = ("attention_backend", "moe_backend")  # Of vllm_kwargs.
# These act only with `precision: fp8`, which is refused.
FP8 = ("is_mx", "num_*_layers_in_bf16", "pow2_*", "quantization_ignored_*", "use_deep_gemm")
INERT = (
    "*_parser_plugin",
    "*metrics_logger*",
    "async_engine",
    "expose_http_server",
    "http_*",
    "load_format",
    "refit_*",
    "reset_encoder_cache_after_weight_update",
    "skip_tokenizer_init",
    "use_tqdm",
    "zmq_*",
)


def vllm_generation(draft: Draft, section: KeyReader, arguments: KeyReader) -> None:
    variables = section.inner("env_vars")
    switch = variables.take("VLLM_BATCH_INVARIANT", "0")
    stack = "stock" if str(switch.value) == "0" else "native"
    draft.put("generation.stack", replace(switch, value=stack))
    variables.keys.pop("VLLM_BATCH_INVARIANT", None)  # The harness sets it, from the stack.
    draft.environment("generation", variables)
    for name, short in LAYOUT.items():
        draft.put(f"generation.layout.{short}", section.take(name, 1))

    dtype = draft.settings["training.dtype"].value
    if (precision := section.take("precision", dtype)).value == "fp8":
        draft.unsupported(precision, "NeMo RL's FP8 for vLLM", dtype)
        kind = "mxfp8" if section.flag("is_mx").value else "blockwise"
        draft.settings["generation.fp8"] = replace(precision, value=kind)
    else:
        draft.settings["generation.dtype"] = precision
    # Without the key, NeMo RL passes none, and vLLM's default applies.
    mode = section.take("logprobs_mode", "raw_logprobs")
    given = arguments.take("logprobs_mode")
    draft.settings["generation.logprobs_mode"] = mode if given.value is None else given
    if (state := arguments.take("mamba_ssm_cache_dtype")).value is not None:
        draft.settings["generation.mamba_state"] = state

    options: dict[str, Setting] = section.given(ENGINE) | arguments.given(arguments.keys)
    kernels = {name: options.pop(name) for name in KERNELS if name in options}
    draft.options("generation", options)
    draft.options("generation", kernels, kernels=True)
    draft.stand_in(SIZED, section.given(["gpu_memory_utilization", "max_model_len"]))
    draft.require_off(section.take("fp32_lm_head"), "an output layer in float32")
    section.skip([*FP8, *INERT])
    draft.finish(section)
