"""Megatron assumes CUDA. These stand-ins let it run on a CPU, over gloo."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.inference import communication_utils
from megatron.core.inference.contexts import dynamic_context
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher

from harnesses.megatron.compat import patched

FACTORIES = ("empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")
CACHES_ANGLES = hasattr(RotaryEmbedding, "_get_cached_emb")  # Newer releases do, by CUDA device.
Patches = list[tuple[object, str, Any]]
ON_CPU = "Megatron runs on the CPU, with stand-ins for torch.cuda and no CUDA graphs"


@contextmanager
def stand_ins(device: torch.device, collectives: str | None = None) -> Iterator[None]:
    """The device decides the `collectives`: gloo on a CPU, and NCCL on a GPU."""
    if (device.type, collectives) in (("cuda", "gloo"), ("cpu", "nccl")):
        raise ValueError(f"Megatron cannot use {collectives} on {device.type}.")
    with ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for patch in _cpu_patches():
                stack.enter_context(patched(*patch))
        yield


def _cpu_patches() -> Patches:
    return [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
        (torch.cuda, "Stream", _Done),
        (torch.cuda, "Event", _Done),
        (torch.cuda, "current_stream", _Done),
        (torch.cuda, "stream", nullcontext),
        (torch.cuda, "synchronize", _Done),
        (torch.cuda, "memory_stats", Counter),  # Suspending the engine logs them.
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (torch.Tensor, "type", _cuda_type),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in FACTORIES),
        *[(RotaryEmbedding, "_get_cached_emb", _uncached_angles)] * CACHES_ANGLES,
        (random, "_get_cuda_rng_state", _Done),  # Recomputed layers save and restore it.
        (random, "_set_cuda_rng_state", _Done),
        (dynamic_context, "triton_append_key_value_cache", None),
        (token_dispatcher, "maybe_move_tensor_to_cpu", _already_on_cpu),
        (communication_utils, "_is_cuda", _Done),
    ]


class _Done:
    """A stream or an event on a device whose work is always finished."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return _Done

    def elapsed_time(self, other: Any) -> float:
        return 0.0


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*arguments: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _cuda_type(tensor: Any, *arguments: Any, **options: Any) -> Any:
    """The optimizers know a parameter's dtype by its CUDA type's name."""
    found = torch._C.TensorBase.type(tensor, *arguments, **options)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


def _uncached_angles(module: Any, length: int, offset: int, *_: Any) -> Any:
    return module._get_emb_and_scale(length, offset)


def _already_on_cpu(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value
