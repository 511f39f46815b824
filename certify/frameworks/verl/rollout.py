"""`actor_rollout_ref.rollout`: the inference engine, and sampling."""

from dataclasses import replace

from certify.core.errors import UsageError
from certify.core.resolved import Setting
from certify.frameworks.common.draft import BATCHED, Draft
from certify.frameworks.common.generation import (
    APART,
    choose_stack,
    engine_arguments,
    own_sampling,
    passed_through,
    sampling,
)
from certify.frameworks.common.recipe import KeyReader
from certify.frameworks.common.training import long_dtype
from certify.frameworks.verl.sources import VERL

# By engine: the keys that verl passes on, and the engine's name for each.
PASSED = {
    "vllm": {
        name: name
        for name in (
            "cudagraph_capture_sizes",
            "enable_chunked_prefill",
            "enable_prefix_caching",
            "enforce_eager",
            "gpu_memory_utilization",
            "logprobs_mode",
            "max_model_len",
            "max_num_batched_tokens",
            "max_num_seqs",
            "scheduling_policy",
        )
    },
    "sglang": {
        "enforce_eager": "disable_cuda_graph",
        "gpu_memory_utilization": "mem_fraction_static",
        "max_num_seqs": "max_running_requests",
    },
}
INERT = (
    "_target_",
    "agent",
    "checkpoint_*",
    "custom",
    "disable_log_stats",
    "do_sample",
    "enable_rollout_routing_replay",  # It only records. The trainer's router_replay acts.
    "enable_sleep_mode",
    "free_cache_engine",
    "ignore_eos",
    "layer_name_map",
    "layered_summon",
    "limit_images",
    "load_format",
    "mode",
    "moe_load_balance_metrics_interval",
    "mtp",  # This and qat follow the model's and the actor's.
    "multi_*",
    "n",
    "n_gpus_per_node",
    "nnodes",
    "over_sample_rate",
    "profiler",
    "prometheus",
    "prompt_length",
    "qat",
    "quantization_config_file",
    "router_config_path",
    "seed",
    "server",
    "sglang_engine_mode",
    "skip_*",
    "standalone_gpu_memory_utilization",
    "trace",
    "update_weights_bucket_megabytes",
    "val_kwargs",
)


def read_rollout(draft: Draft, section: KeyReader, switched: list[Setting]) -> None:
    """`switched` has the stacks that the job switches on elsewhere."""
    if (engine := section.take("name")).value is None:
        raise UsageError(f"No engine is named. Set {engine.key} to vllm or sglang.")
    if (name := str(engine.value)) not in PASSED:
        draft.unsupported(engine, "this engine, only vLLM or SGLang", name := "vllm")
    draft.put("generation.engine", replace(engine, value=name))
    draft.notes.append(APART)
    options = {PASSED[name][key]: it for key, it in section.given(PASSED[name]).items()}
    kinds = section.inner("engine_kwargs")
    options |= passed_through(kinds.inner(name))
    for other in kinds.unread():
        draft.inactive(kinds.inner(other), f"Generation runs on {name}.", VERL)
    # Each engine has its own switch for its invariant mode.
    switches = {"vllm": section.flag("full_determinism")}
    native = switches.get(name) or options.pop("enable_deterministic_inference", None)
    own = [replace(native, value="native")] if native and native.value else []
    choose_stack(draft, switched + own)
    if name == "vllm":
        options.setdefault("logprobs_mode", section.take("logprobs_mode", "processed_logprobs"))
        options.setdefault("enable_prefix_caching", section.flag("enable_prefix_caching", True))
        own_sampling(options, engine)
    engine_arguments(draft, options)
    _layout(draft, section)
    _sampling(draft, section, options.get("logprobs_mode"))
    draft.settings["generation.dtype"] = long_dtype(section.take("dtype", "bfloat16"))
    if (quantised := section.take("quantization")).value is not None:
        draft.unsupported(quantised, "verl's quantised generation", None)
        draft.settings["generation.fp8"] = quantised
    draft.require_off(draft.switch(section.inner("disaggregation")), "disaggregated serving")
    draft.stand_in(BATCHED, section.given(section.matching(["log_prob_*"])))
    section.skip([*INERT, *PASSED["vllm"]])
    draft.finish(section)


def _layout(draft: Draft, section: KeyReader) -> None:
    tp, ep = section.size("tensor_model_parallel_size", 2), section.size("expert_parallel_size", 1)
    draft.put("generation.layout.tp", tp)
    draft.put("generation.layout.ep", ep)
    if ep.value not in (1, tp.value):
        draft.unsupported(ep, "experts spread over other ranks than TP's", tp.value)
    for name, what in {
        "data_parallel_size": "an engine's own data parallelism",
        "pipeline_model_parallel_size": "a pipeline in generation, and neither can verl",
        "moe_tensor_parallel_size": "what verl takes only with TensorRT-LLM",
    }.items():
        if (size := section.take(name, 1)).value != 1:
            draft.unsupported(size, what, 1)


def _sampling(draft: Draft, section: KeyReader, mode: Setting | None) -> None:
    length = section.take("response_length")
    if length.value is None:
        length = draft.recipe.section("data").take("max_response_length")
    given = section.given(["temperature", "top_p", "top_k"])
    sampling(draft, given, length)
    fix = draft.recipe.fix
    if (penalty := section.take("repetition_penalty", 1)).value != 1:
        draft.ignored(penalty, "verl samples with 1, whatever it says.", "Remove it.", VERL)
    if not (returned := section.flag("calculate_log_probs", True)).value:
        problem = "Generation returns no logprobs, so the job has nothing to compare."
        draft.add("reason", returned, problem, fix(returned.key, True), VERL)
    if mode and mode.value == "raw_logprobs":
        if draft.final("sampling.temperature") not in (None, 1):
            problem = "Generation reports raw logprobs, and the trainer applies the temperature."
            draft.obstacle(mode, problem, fix(mode.key, "processed_logprobs"), VERL)
    elif mode:
        for name, neutral in ("top_p", (1,)), ("top_k", (-1, 0)):
            if name in given and given[name].value not in neutral:
                problem = f"Generation renormalises after {name}, and verl's trainer does not."
                draft.obstacle(given[name], problem, fix(given[name].key, neutral[0]), VERL)
