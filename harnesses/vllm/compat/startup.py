"""How an engine is configured, and how its workers load and warm up."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from harnesses.vllm.compat.seams import replace, require, wrap


def newer_features(config: Any) -> dict[str, Any]:
    """Whether each is on. A release without its setting has no such feature."""
    return {
        "watermarking": getattr(config, "watermark_config", None),
        "use_replayssm": getattr(config.cache_config, "use_replayssm", False),
    }


def skip_jit_warmup(config: Any) -> None:
    if hasattr(config.kernel_config, "enable_jit_warmup"):
        config.kernel_config.enable_jit_warmup = False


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
    before: Callable[[Any], None], after: Callable[[Any], None], **methods: Callable[[Any], Any]
) -> None:
    """Call these with each worker's model runner, before it builds its model and once loaded.

    `methods` take the runner too, and an engine's `collective_rpc` reaches them by name.
    """
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def init_device(original: Any, wrapper: Any) -> None:
        original(wrapper)
        runner = wrapper.worker.model_runner
        for name, method in methods.items():
            setattr(wrapper.worker, name, partial(method, runner))

        def load_model(load: Any, *args: Any, **kwargs: Any) -> None:
            before(runner)
            load(*args, **kwargs)
            after(runner)

        wrap(runner, "load_model", load_model)

    wrap(WorkerWrapperBase, "init_device", init_device)
