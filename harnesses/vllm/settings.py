"""From a config to vLLM's environment and engine arguments, and back to what took effect."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from certify.protocol import Feature, Setup, UsageError
from harnesses.common.platform import DTYPES
from harnesses.limits import vllm as limits
from harnesses.models.classes import model_class
from harnesses.vllm import cache, compat, plugin

LOAD_FORMAT = limits.FIXED["load_format"]
# Enough for the suites' largest batch, longest prefill and fullest cache.
DEFAULTS = {"max_num_seqs": 384, "max_num_batched_tokens": 8192}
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
    from vllm.usage.usage_lib import UsageContext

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
            arguments = EngineArgs(**defaults(setup) | own | options | fixed)
            return arguments.create_engine_config(UsageContext.LLM_CLASS if setup.timed else None)
        except UsageError:
            raise
        except (ValueError, TypeError, AttributeError, KeyError, NotImplementedError) as error:
            reason = " ".join(str(error).split())[:400]
            raise UsageError(f"vLLM refuses this model, layout or options: {reason}") from None

    config = create({})
    if not setup.model.spec.has_blocks:
        config = create(cache.unknown_defaults(setup, config))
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


def defaults(setup: Setup) -> dict[str, Any]:
    """Where certify's differ from vLLM's."""
    chosen = DEFAULTS | cache.defaults(setup)
    # Without chunks, vLLM makes room for the longest prompt. A GPU is timed at vLLM's own budget.
    if setup.side.options.get("enable_chunked_prefill") is False or (setup.timed and not _on_cpu()):
        del chosen["max_num_batched_tokens"]
    if not (setup.timed or _on_cpu()) and (setup.config.steps or setup.config.suite != "quick"):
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
    scheduler, paged = config.scheduler_config, config.cache_config
    return setup.side.engine_options | {
        "logprobs_mode": config.model_config.logprobs_mode,
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "enable_chunked_prefill": scheduler.enable_chunked_prefill,
        "enable_prefix_caching": paged.enable_prefix_caching,
        "block_size": paged.block_size,
        "kv_cache_memory_bytes": paged.kv_cache_memory_bytes,
        "async_scheduling": scheduler.async_scheduling,
        "enable_sleep_mode": config.model_config.enable_sleep_mode,
        "compilation_mode": getattr(config.compilation_config.mode, "name", "NONE"),
        "cudagraph_mode": _graph_mode(config),
        "VLLM_BATCH_INVARIANT": os.environ["VLLM_BATCH_INVARIANT"],
    }


def _graph_mode(config: Any) -> str:
    return getattr(config.compilation_config.cudagraph_mode, "name", "NONE")
