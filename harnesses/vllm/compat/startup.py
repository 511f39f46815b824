"""How an engine is configured, and how its workers load and warm up."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from harnesses.vllm.compat.seams import has_module, replace, require, wrap


def newer_features(config: Any) -> dict[str, Any]:
    """Whether each is on. A release without its setting has no such feature."""
    return {
        "watermarking": getattr(config, "watermark_config", None),
        "use_replayssm": getattr(config.cache_config, "use_replayssm", False),
    }


def skip_jit_warmup(config: Any) -> None:
    if hasattr(config.kernel_config, "enable_jit_warmup"):
        config.kernel_config.enable_jit_warmup = False


def skip_delta_warmup() -> None:
    """A GPU's worker would compile and run vLLM's own kernels for the delta rule."""
    if has_module(name := "vllm.model_executor.warmup.qwen_triton_warmup"):
        replace(import_module(name), "_QWEN_MODEL_TYPES", frozenset())


def skip_foreign_warmup(config: Any) -> None:
    """Older releases import MiniMax M3, and its kernels' packages, to warm up any other model."""
    older = not hasattr(config.kernel_config, "enable_jit_warmup")
    if older and "minimax" not in config.model_config.hf_config.model_type:
        skipped: Any = ModuleType("vllm.model_executor.warmup.minimax_m3_msa_warmup")
        skipped.minimax_m3_msa_warmup = lambda worker: None
        sys.modules[skipped.__name__] = skipped


def inspect_models_in_process() -> None:
    """vLLM imports itself again in a subprocess only to keep CUDA out of the one that forks."""
    from vllm.model_executor.models import registry

    replace(registry, "_run_in_subprocess", lambda function: function())


def break_graphs_at_attention(layer: Any) -> None:
    """Keep an attention layer out of piecewise graphs, which would replay one batch's shape.

    Older releases do so only if breakable graphs were on when they were imported.
    """
    from vllm.compilation import breakable_cudagraph as graphs
    from vllm.model_executor.layers.attention import attention

    require(attention, "unified_attention_with_output")
    attend = vars(attention).setdefault("as_registered", attention.unified_attention_with_output)
    if graphs.is_breakable_cudagraph_enabled() and attend.__code__.co_filename != graphs.__file__:
        attention.unified_attention_with_output = graphs.eager_break_during_capture(attend)
        replace(layer, "use_direct_call", True)  # The registered operator cannot be changed.


def around_loading(
    context: Callable[[Any], AbstractContextManager], **methods: Callable[[Any], Any]
) -> None:
    """Each worker's model runner builds and loads its model inside `context(runner)`.

    `methods` take the runner too, and an engine's `collective_rpc` reaches them by name.
    """
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def init_device(original: Any, wrapper: Any) -> None:
        original(wrapper)
        runner = wrapper.worker.model_runner
        for name, method in methods.items():
            setattr(wrapper.worker, name, partial(method, runner))

        def load_model(load: Any, *args: Any, **kwargs: Any) -> None:
            with context(runner):
                load(*args, **kwargs)

        wrap(runner, "load_model", load_model)

    wrap(WorkerWrapperBase, "init_device", init_device)
