"""Megatron assumes CUDA and NCCL. These stand-ins let it run on a CPU, and over gloo."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.inference import communication_utils
from megatron.core.inference.contexts import dynamic_context
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher

from harnesses.megatron.compat import patched

FACTORIES = ("empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")
Patches = list[tuple[object, str, Any]]


def substitutions(device: torch.device, collectives: str | None) -> list[str]:
    if device.type == "cpu":
        return ["Megatron runs on the CPU, with stand-ins for torch.cuda and no CUDA graphs"]
    if collectives == "gloo":
        return ["Megatron's ranks share a GPU, so its messages are staged through the host"]
    return []


@contextmanager
def stand_ins(device: torch.device, collectives: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        patches: Patches = []
        if device.type == "cpu":
            patches = _cpu_patches()
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if collectives == "gloo":  # The CPU needs neither, but this way its tests run them.
            patches += [
                (dist, "batch_isend_irecv", _staged_sends),
                (param_and_grad_buffer, "_coalescing_manager", _one_by_one),
            ]
        for patch in patches:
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
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (torch.Tensor, "type", _cuda_type),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in FACTORIES),
        (RotaryEmbedding, "_get_cached_emb", _uncached_angles),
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


@contextmanager
def _one_by_one(*_: Any, **__: Any) -> Iterator[_Done]:
    """Gloo's coalesced collectives crash on CUDA tensors. Finish each one by itself instead."""
    with ExitStack() as stack:
        for owner, name in [
            (param_and_grad_buffer, "dist_all_gather_func"),
            (param_and_grad_buffer, "dist_reduce_scatter_func"),
            (dist, "all_reduce"),
        ]:
            stack.enter_context(patched(owner, name, partial(_finished, getattr(owner, name))))
        yield _Done()


def _finished(collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if (work := collective(*arguments, **options)) is not None:
        work.wait()
    return work


def _staged_sends(operations: list[Any]) -> list[Any]:
    """Gloo sends and receives host memory only. All are posted before any is waited for."""
    staged = [operation.tensor.detach().cpu().contiguous() for operation in operations]
    works = [it.op(host, it.peer, it.group) for it, host in zip(operations, staged, strict=True)]
    for operation, host, work in zip(operations, staged, works, strict=True):
        work.wait()
        if operation.op is dist.irecv:
            operation.tensor.detach().copy_(host)
    return []
