"""`policy.generation.vllm_cfg` and `vllm_kwargs`."""

from dataclasses import replace

from certify.frameworks.common.draft import Draft
from certify.frameworks.common.generation import (
    choose_stack,
    engine_arguments,
    passed_through,
    switched_stacks,
)
from certify.frameworks.common.recipe import KeyReader

LAYOUT = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "expert_parallel_size": "ep",
}
ENGINE = ("enable_prefix_caching", "enforce_eager", "kv_cache_dtype", "logprobs_mode")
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
    switched = switched_stacks("vllm", variables)
    choose_stack(draft, switched, f"{variables.home}.VLLM_BATCH_INVARIANT")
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
    options = section.given([*ENGINE, "gpu_memory_utilization", "max_model_len"])
    options |= passed_through(arguments)
    draft.settings["generation.logprobs_mode"] = options.get("logprobs_mode", mode)
    engine_arguments(draft, options)
    draft.require_off(section.take("fp32_lm_head"), "an output layer in float32")
    section.skip([*FP8, *INERT])
    draft.finish(section)
