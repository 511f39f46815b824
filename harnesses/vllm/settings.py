"""From a config to vLLM's environment and engine arguments, and back to what took effect."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from certify.core.spec import Attention, LatentAttention, ModelSpec
from certify.protocol import Feature, Setup, UsageError
from harnesses.common.mixer import most_requests, state_bytes
from harnesses.common.platform import DTYPES
from harnesses.limits import vllm as limits
from harnesses.models.classes import model_class, sized_spec
from harnesses.vllm import compat, plugin

LOAD_FORMAT = limits.FIXED["load_format"]
# Enough for the suites' largest batch, longest prefill and fullest cache.
DEFAULTS = {"max_num_seqs": 384, "max_num_batched_tokens": 8192}
CACHE_TOKENS = 36_864  # Outside `quick`, which expects nothing of the cache.
LONGEST_PROMPT = 8192  # Of those that certify makes up, outside `full`.
PRIVATE = limits.PRIVATE
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1"}


def set_environment(setup: Setup, on_cpu: bool) -> None:
    """Before vLLM is imported. Only `options.env` can take it off loopback, for several nodes."""
    os.environ.update(LOOPBACK | setup.side.environment | limits.fixed_environment(setup, on_cpu))


@contextmanager
def engine_config(setup: Setup) -> Iterator[Any]:
    """A `VllmConfig`, whose model is a lone config.json for as long as the context lasts."""
    with tempfile.TemporaryDirectory(prefix="certify-vllm-") as folder:
        model = setup.model
        # A multimodal checkpoint names the class of the whole alone.
        named = {"architectures": [model_class(model).__name__]} if model.stored.multimodal else {}
        _check_class(model.config | named)
        Path(folder, "config.json").write_text(json.dumps(model.config | named))
        for code in model.folder.glob("*.py") if model.folder and model.runs_own_code else ():
            shutil.copy(code, folder)
        yield _create_config(setup, folder)


def _check_class(config: dict[str, Any]) -> None:
    for name in filter(compat.lacks_class, config.get("architectures") or ()):
        raise UsageError(
            f"vLLM {limits.version()} has no {name}, the text model that certify loads. "
            "Install a release that has it, such as 0.35.0."
        )


def _create_config(setup: Setup, folder: str) -> Any:
    from vllm.engine.arg_utils import EngineArgs

    layout, options = setup.side.layout, setup.side.engine_options
    fixed = limits.FIXED | {
        "model": folder,
        "dtype": str(DTYPES[setup.config.precision.dtype]).removeprefix("torch."),
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
        "enable_expert_parallel": layout.ep > 1,
    }
    if setup.model.runs_own_code:
        fixed["trust_remote_code"] = True
    if layout.ranks > 1:
        from harnesses.vllm.executor import RankExecutor

        fixed["distributed_executor_backend"] = RankExecutor
    limits.check_names(options, [field.name for field in dataclasses.fields(EngineArgs)])

    def create(own: dict[str, Any]) -> Any:
        try:
            return EngineArgs(**defaults(setup) | own | options | fixed).create_engine_config()
        except UsageError:
            raise
        except (ValueError, TypeError, AttributeError, KeyError, NotImplementedError) as error:
            reason = " ".join(str(error).split())[:400]
            raise UsageError(f"vLLM refuses this model, layout or options: {reason}") from None

    config = create({})
    if not setup.model.spec.has_blocks:
        config = create(_unknown_defaults(setup, config))
    if config.model_config.is_hybrid and setup.side.stack != "invariant" and _on_cpu():
        _check_cpu_hybrid(config)
    return config


def _on_cpu() -> bool:
    return os.environ[plugin.CPU] != "0"


def _check_cpu_hybrid(config: Any) -> None:
    if config.cache_config.enable_prefix_caching or not compat.has_module("vllm._cpu_ops"):
        raise UsageError(
            "On a CPU, vLLM's own recurrent layers need vLLM 0.35.0 or later, and "
            "generation.options.enable_prefix_caching=false."
        )


def _unknown_defaults(setup: Setup, config: Any) -> dict[str, Any]:
    """Only vLLM's own config says what an unknown family's cache holds."""
    model, parallel = config.model_config, config.parallel_config
    if model.is_attention_free:
        raise UsageError(f"{setup.model.name} has no attention, which engine=vllm needs.")
    token = 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    chosen, tokens = {}, _lengths(setup)[1]
    if model.is_hybrid:
        chosen = _state_defaults(setup, compat.state_bytes(config), token)
        tokens += _state_tokens(setup, chosen)
    if _memory(setup):
        layers = -(-len(sized_spec(setup.model).layers) // setup.side.layout.pp)
        # A quarter more: vLLM pads unlike layers to equal groups.
        chosen["kv_cache_memory_bytes"] = layers * tokens * token * 5 // 4
    return chosen


def defaults(setup: Setup) -> dict[str, Any]:
    """Where certify's differ from vLLM's."""
    chosen = DEFAULTS | _hybrid_defaults(setup) | _memory(setup)
    if setup.side.options.get("enable_chunked_prefill") is False:
        del chosen["max_num_batched_tokens"]  # vLLM then makes room for the longest prompt.
    if setup.timed:  # A stopwatch cannot tell prefill from decode in passes that overlap.
        chosen["async_scheduling"] = False
    elif not _on_cpu() and (setup.config.steps or setup.config.suite != "quick"):
        chosen["enable_sleep_mode"] = True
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
        "stopping": True,
        "prompt_logprobs": True,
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
        "enable_sleep_mode": config.model_config.enable_sleep_mode,
        "compilation_mode": getattr(config.compilation_config.mode, "name", "NONE"),
        "cudagraph_mode": _graph_mode(config),
        "VLLM_BATCH_INVARIANT": os.environ["VLLM_BATCH_INVARIANT"],
    }


def _memory(setup: Setup) -> dict[str, Any]:
    """vLLM would fill the device with its cache, and leave nothing to the trainer."""
    if {"gpu_memory_utilization", "kv_cache_memory_bytes"} & setup.side.engine_options.keys():
        return {}
    spec, (longest, tokens) = setup.model.spec, _lengths(setup)
    size = None
    if spec.recurrent:
        size = _hybrid_bytes(setup, tokens)
    elif spec.has_blocks:
        kinds = _padded_layers(spec)
        stages = setup.side.layout.pp if len(kinds) == 1 else 1
        size = -(-kinds.total() // stages) * tokens * _token_bytes(setup)
    # With the cache's size given, the share is only what has to be free at the start.
    return {
        "max_model_len": longest,
        "kv_cache_memory_bytes": size,
        "gpu_memory_utilization": 0.01,
    }


def _lengths(setup: Setup) -> tuple[int, int]:
    """The longest sequence, and the tokens that the cache must hold."""
    config, options = setup.config, setup.side.engine_options
    longest = sized_spec(setup.model).context
    if isinstance(asked := options.get("max_model_len"), int) and asked > 0:
        longest = asked
    elif config.suite != "full" and config.prompts is None:
        longest = min(longest, LONGEST_PROMPT + config.sampling.max_new_tokens)
    held = 0 if config.suite == "quick" else CACHE_TOKENS
    if setup.timed:
        held = config.bench.cache_tokens(options.get("block_size") or 16)
    return longest, max(longest, held) + 1024


def _hybrid_defaults(setup: Setup) -> dict[str, Any]:
    if not (block := setup.model.spec.recurrent):
        return {}
    return _state_defaults(setup, state_bytes(block, setup.side.layout.tp), _token_bytes(setup))


def _state_defaults(setup: Setup, state: int, token: int) -> dict[str, Any]:
    """vLLM grows its blocks until one holds a recurrent state. Suites need that size beforehand."""
    return {
        "block_size": -(-state // (64 * token)) * 64,
        "enable_prefix_caching": False,
        "max_num_seqs": most_requests(setup.config.suite),
    }


def _state_tokens(setup: Setup, chosen: dict[str, Any]) -> int:
    """Each request holds a block in every layer."""
    sizes = chosen | {
        key: it for key, it in setup.side.engine_options.items() if isinstance(it, int)
    }
    return (sizes["max_num_seqs"] + 1) * sizes["block_size"]


def _hybrid_bytes(setup: Setup, tokens: int) -> int:
    layers = _padded_layers(setup.model.spec)
    held = _state_tokens(setup, _hybrid_defaults(setup)) * layers.total()
    return (held + (layers.total() - layers["state"]) * tokens) * _token_bytes(setup)


def _padded_layers(spec: ModelSpec) -> Counter[str]:
    """Those with each kind of cache. vLLM deals them into equal groups, and pads the last ones."""
    counts = Counter(f"window of {block.window}" for block in spec.blocks(Attention))
    if spec.recurrent:
        counts["state"] = len(spec.blocks(type(spec.recurrent)))
    least, most = min(counts.values()), max(counts.values())
    group = most if most < 1.5 * least else least
    return Counter({kind: -(-count // group) * group for kind, count in counts.items()})


def _token_bytes(setup: Setup) -> int:
    """Of one token's keys and values, in one layer on one rank."""
    block = setup.model.spec.attention
    values = 2 * -(-block.kv_heads // setup.side.layout.tp) * block.head_size
    if isinstance(block, LatentAttention) and os.environ.get("VLLM_MLA_DISABLE", "0") == "0":
        values = block.latent + block.rope_size
    return values * DTYPES[setup.config.precision.dtype].itemsize


def _graph_mode(config: Any) -> str:
    return getattr(config.compilation_config.cudagraph_mode, "name", "NONE")
