"""From a config to vLLM's environment and engine arguments, and back to what took effect."""

import dataclasses
import difflib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from certify.protocol import Feature, Setup, UsageError
from harnesses.models import hybrid
from harnesses.models.architecture import expert_count, head_size
from harnesses.platform import DTYPES
from harnesses.vllm import plugin

LOAD_FORMAT = "certify"
# Enough for the suites' largest batch, longest prefill and fullest cache.
DEFAULTS = {"max_num_seqs": 384, "max_num_batched_tokens": 8192}
CACHE_TOKENS = 36_864  # Outside `quick`, which expects nothing of the cache.
LONGEST_PROMPT = 8192  # Of those that certify makes up, outside `full`.
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1"}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1"}
# Engine arguments that the config sets another way.
SET_ELSEWHERE = {
    "model": "model.name",
    "hf_overrides": "a model folder with that config.json",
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


def set_environment(setup: Setup, on_cpu: bool) -> None:
    """Before vLLM is imported. Only `options.env` can take it off loopback, for several nodes."""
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
    os.environ.update(LOOPBACK | given | fixed)


def check_layout(setup: Setup, architecture: Any) -> None:
    layout, experts = setup.side.layout, expert_count(architecture)
    if not experts and layout.ep * layout.etp > 1:
        raise UsageError("The model has no experts. Leave generation.layout.ep and etp at 1.")
    if experts and sorted((layout.ep, layout.etp)) != [1, layout.tp]:
        size = max(layout.tp, layout.ep, layout.etp)
        raise UsageError(
            "vLLM spreads experts over its tensor-parallel ranks, but generation.layout has "
            f"tp={layout.tp}, ep={layout.ep} and etp={layout.etp}. Set tp={size}, and either "
            f"ep={size} or etp={size}."
        )
    if experts % layout.ep:
        raise UsageError(
            f"generation.layout.ep={layout.ep} does not divide the model's {experts} experts. "
            "Use a divisor."
        )
    if layout.pp > architecture.num_hidden_layers:
        raise UsageError(
            f"generation.layout.pp={layout.pp} is more than the model's "
            f"{architecture.num_hidden_layers} layers. Use fewer stages."
        )


@contextmanager
def engine_config(setup: Setup, architecture: Any) -> Iterator[Any]:
    """A `VllmConfig`, whose model is a lone config.json for as long as the context lasts."""
    with tempfile.TemporaryDirectory(prefix="certify-vllm-") as folder:
        Path(folder, "config.json").write_text(json.dumps(setup.model.config))
        yield _create_config(setup, architecture, folder)


def _create_config(setup: Setup, architecture: Any, folder: str) -> Any:
    from vllm.engine.arg_utils import EngineArgs

    layout, options = setup.side.layout, setup.side.engine_options
    fixed = {
        "model": folder,
        "load_format": LOAD_FORMAT,
        "skip_tokenizer_init": True,
        "dtype": str(DTYPES[setup.config.precision.dtype]).removeprefix("torch."),
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
        "enable_expert_parallel": layout.ep > 1,
        "distributed_executor_backend": "uni",
        "disable_log_stats": True,
    }
    if layout.ranks > 1:
        from harnesses.vllm.executor import RankExecutor

        fixed["distributed_executor_backend"] = RankExecutor
    _check_options(options, fixed, [field.name for field in dataclasses.fields(EngineArgs)])
    try:
        return EngineArgs(**defaults(setup, architecture) | options | fixed).create_engine_config()
    except UsageError:
        raise
    except (ValueError, TypeError, AttributeError, KeyError, NotImplementedError) as error:
        reason = " ".join(str(error).split())[:400]
        raise UsageError(f"vLLM refuses this model, layout or options: {reason}") from None


def defaults(setup: Setup, architecture: Any) -> dict[str, Any]:
    """Where certify's differ from vLLM's."""
    chosen = DEFAULTS | _hybrid_defaults(setup, architecture) | _memory(setup, architecture)
    if setup.side.options.get("enable_chunked_prefill") is False:
        del chosen["max_num_batched_tokens"]  # vLLM then makes room for the longest prompt.
    if setup.timed:  # A stopwatch cannot tell prefill from decode in passes that overlap.
        chosen["async_scheduling"] = False
    return chosen


def do_without_peers(config: Any) -> None:
    """For ranks that share a GPU. These collectives map each other's memory."""
    config.parallel_config.disable_custom_all_reduce = True
    os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")


def features(config: Any) -> frozenset[Feature]:
    present: dict[Feature, bool] = {
        "batching": config.scheduler_config.max_num_seqs > 1,
        "arrivals": config.scheduler_config.max_num_seqs > 1,
        "preemption": config.scheduler_config.max_num_seqs > 1,
        "chunked_prefill": config.scheduler_config.enable_chunked_prefill,
        "prefix_cache": config.cache_config.enable_prefix_caching,
        "graphs": _graph_mode(config) != "NONE",
        "tied_routers": True,
    }
    return frozenset(feature for feature, on in present.items() if on)


def effective(setup: Setup, config: Any) -> dict[str, Any]:
    """The user's options, and what vLLM made of the settings that decide its schedules."""
    scheduler, cache = config.scheduler_config, config.cache_config
    return setup.side.engine_options | {
        "logprobs_mode": config.model_config.logprobs_mode,
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "enable_chunked_prefill": scheduler.enable_chunked_prefill,
        "enable_prefix_caching": cache.enable_prefix_caching,
        "block_size": cache.block_size,
        "kv_cache_memory_bytes": cache.kv_cache_memory_bytes,
        "async_scheduling": scheduler.async_scheduling,
        "compilation_mode": getattr(config.compilation_config.mode, "name", "NONE"),
        "cudagraph_mode": _graph_mode(config),
        "VLLM_BATCH_INVARIANT": os.environ["VLLM_BATCH_INVARIANT"],
    }


def _check_options(options: dict[str, Any], fixed: dict[str, Any], known: list[str]) -> None:
    for key, value in options.items():
        setting = f"generation.options.{key}"
        if key not in known:
            near = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {near[0]}?" if near else "Use the names of vllm.EngineArgs."
            raise UsageError(f"{setting} is no setting of vLLM. {hint}")
        if key in SET_ELSEWHERE:
            raise UsageError(f"{setting} would be ignored. Use {SET_ELSEWHERE[key]}.")
        if key in fixed and value != fixed[key]:
            raise UsageError(f"{setting} would be ignored: certify has to set it. Remove it.")
        if key.startswith(UNSUPPORTED) and value not in (None, False):
            raise UsageError(f"{setting} is not supported with engine=vllm. Remove it.")
    if (mode := options.get("logprobs_mode", LOGPROBS_MODES[0])) not in LOGPROBS_MODES:
        raise UsageError(
            f"generation.options.logprobs_mode={mode} returns no logprobs. "
            f"Use {' or '.join(LOGPROBS_MODES)}."
        )


def _memory(setup: Setup, architecture: Any) -> dict[str, Any]:
    """vLLM would fill the device with its cache, and leave nothing to the trainer."""
    config, layout, options = setup.config, setup.side.layout, setup.side.engine_options
    if {"gpu_memory_utilization", "kv_cache_memory_bytes"} & options.keys():
        return {}
    longest = architecture.max_position_embeddings  # The cache must hold one such sequence.
    if isinstance(asked := options.get("max_model_len"), int) and asked > 0:
        longest = asked
    elif config.suite != "full" and config.prompts is None:
        longest = min(longest, LONGEST_PROMPT + config.sampling.max_new_tokens)
    tokens = max(longest, 0 if config.suite == "quick" else CACHE_TOKENS) + 1024
    if setup.timed:
        tokens = max(longest, config.bench.cache_tokens(options.get("block_size") or 16)) + 1024
    layers = -(-architecture.num_hidden_layers // layout.pp)
    size = layers * tokens * _token_bytes(setup, architecture)
    if hybrid.is_hybrid(architecture):
        size = _hybrid_bytes(setup, architecture, tokens)
    # With the cache's size given, the share is only what has to be free at the start.
    return {
        "max_model_len": longest,
        "kv_cache_memory_bytes": size,
        "gpu_memory_utilization": 0.01,
    }


def _hybrid_defaults(setup: Setup, architecture: Any) -> dict[str, Any]:
    """vLLM grows its blocks until one holds a Mamba state. The suites need that size beforehand."""
    if not hybrid.is_hybrid(architecture):
        return {}
    state = hybrid.state_bytes(architecture, setup.side.layout.tp)
    return {
        "block_size": -(-state // (64 * _token_bytes(setup, architecture))) * 64,
        "enable_prefix_caching": False,
        "max_num_seqs": hybrid.most_requests(setup.config.suite),
    }


def _hybrid_bytes(setup: Setup, architecture: Any, tokens: int) -> int:
    """Each request holds a block in every layer, and vLLM pads the layers to equal groups."""
    asked = {key: it for key, it in setup.side.engine_options.items() if isinstance(it, int)}
    chosen = _hybrid_defaults(setup, architecture) | asked
    counts = [architecture.hybrid_override_pattern.count(it) for it in hybrid.CACHED]
    attention, mamba = (-(-count // min(counts)) * min(counts) for count in counts)
    held = (chosen["max_num_seqs"] + 1) * chosen["block_size"] * (attention + mamba)
    return (held + attention * tokens) * _token_bytes(setup, architecture)


def _token_bytes(setup: Setup, architecture: Any) -> int:
    """Of one token's keys and values, in one layer on one rank."""
    heads = -(-architecture.num_key_value_heads // setup.side.layout.tp)
    return 2 * heads * head_size(architecture) * DTYPES[setup.config.precision.dtype].itemsize


def _graph_mode(config: Any) -> str:
    return getattr(config.compilation_config.cudagraph_mode, "name", "NONE")
