"""What the invariant kernels cover of a vLLM model, and whether an engine's workers have them."""

import inspect
from collections.abc import Iterator
from itertools import chain
from typing import Any

from harnesses.common.forwards import is_replaced, origin, unknown
from harnesses.vllm import compat
from harnesses.vllm.plugin import INVARIANT

# The packages that a model's modules may come from.
KNOWN = "vllm.", "transformers.", "torch.nn.", "harnesses."
# The method that each worker gets. vLLM sends a worker names, but by default no functions.
METHOD = "certify_gaps"


def uncovered(network: Any) -> Iterator[str]:
    for path, module in network.named_modules():
        own_norm = type(module).__name__.endswith("Norm") and not compat.module_kind(module)
        if own_norm or not origin(type(module)).startswith(KNOWN):
            yield unknown(path, module)


def worker_gaps(runner: Any) -> list[str]:
    network, sampler = compat.text_model(runner), compat.sampler_of(runner)
    if gaps := list(uncovered(network)):
        return gaps
    parts = [path for path, module in network.named_modules() if not _has_kernels(module)]
    if sampler and not sampler.is_installed():
        parts.append("The sampler")
    return [f"{part} no longer runs the invariant kernels." for part in parts]


def _has_kernels(module: Any) -> bool:
    match compat.module_kind(module):
        case None:
            return True
        case "attention":
            return is_replaced(module.impl, "attend")
        case "head":
            return is_replaced(module.quant_method, "apply")
        case "mamba" | "delta" | "latent":
            return hasattr(module, "kernels") and "forward" not in vars(module)
        case _:
            return is_replaced(module)


def engine_gaps(engine: Any) -> Any:
    """Every worker's gaps, or for an asynchronous engine a coroutine that returns them."""
    backend = getattr(engine, "llm_engine", engine).vllm_config.attention_config.backend
    # A worker without the plugin has no such method, and a failed call can stop an engine.
    attached = getattr(backend, "name", None) == "CUSTOM"
    absent = [f"The engine started without the plugin. Set {INVARIANT}=1 before it starts."]

    async def ask() -> list[str]:
        return [*chain(*await engine.collective_rpc(METHOD))] if attached else absent

    if inspect.iscoroutinefunction(engine.collective_rpc):
        return ask()
    return [*chain(*engine.collective_rpc(METHOD))] if attached else absent
