"""PEFT's LoRA under the invariant kernels: every pass computes with the merged weight.

Generation gets that very weight, so it needs no adapter kernels, and nothing is ever unmerged.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from harnesses.common.forwards import origin, replace_forward
from harnesses.kernels import grouped_linear
from harnesses.kernels.collectives import shared
from harnesses.kernels.dispatch import backend
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.linear import linear_backward
from harnesses.transformers import compat

LINEAR, PARAMETER = (f"peft.tuners.lora.layer.{name}" for name in ("Linear", "ParamWrapper"))
ADAPTERS = "certify_adapters"  # On an adapted module: PEFT's wrapper for each of its parameters.


@dataclass(frozen=True)
class Factors:
    """The weight gains `scale * b @ a`. Those of a stack have one leading dimension more."""

    a: Tensor
    b: Tensor
    scale: float

    def map(self, change: Callable[[Tensor], Tensor]) -> "Factors":
        return Factors(change(self.a), change(self.b), self.scale)

    def shard(self, group: Any, across_k: bool) -> "Factors":
        """Of this tensor-parallel rank's part of the weight. Every rank holds them whole."""
        whole = self.map(lambda it: shared(it, group))
        if across_k:
            return replace(whole, a=whole.a.chunk(group.size(), 1)[group.rank()])
        return replace(whole, b=whole.b.chunk(group.size())[group.rank()])

    def merged(self, weight: Tensor) -> Tensor:
        """All three have one dtype. The product, the scale and the sum are float32, rounded once.

        An element depends on its own row of `b` and column of `a`, so a shard has the whole's bits.
        """
        a, b = self.a.mT.contiguous(), (-self.b).contiguous()  # Subtracting zero keeps a -0.
        if b.dim() == 2:
            product = differentiable(backend(b).matmul, linear_backward, b, a, None, torch.float32)
        else:
            offsets = torch.arange(len(b) + 1, dtype=torch.int32, device=b.device) * b.shape[1]
            product = grouped_linear(b.flatten(0, 1).float(), a.float(), offsets)
        return (weight - product.view(weight.shape) * self.scale).to(weight.dtype)

    def linear(
        self, run: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """`run(x, merged weight, bias)`. The backward pass is low-rank, and merges nothing."""

        def forward(*_: Any) -> Tensor:
            return run(x, self.merged(weight), bias)

        return differentiable(forward, _backward, x, self.a, self.b, weight, bias, self.scale)


def _backward(
    grad: Tensor, x: Tensor, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor | None, ...]:
    trained, dtype = weight.requires_grad, torch.float32 if grad.is_cpu else grad.dtype
    grad, x, a, b, weight = (it.to(dtype) for it in (grad, x, a, b, weight))
    low = grad @ b * scale
    return (
        torch.addmm(low @ a, grad, weight),
        low.T @ x,
        grad.T @ (x @ a.T) * scale,
        grad.T @ x if trained else None,
        None if bias is None else grad.sum(0, dtype=torch.float32),
    )


def is_wrapper(module: Any) -> bool:
    return origin(type(module)) in (LINEAR, PARAMETER)


def own_modules(model: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """`named_modules` without the adapters. A wrapper and what it wraps share the plain path."""
    yield path, model
    if is_wrapper(model):
        yield from own_modules(model.base_layer, path)
        return
    for name, child in model.named_children():
        yield from own_modules(child, f"{path}.{name}" if path else name)


def register(wrapper: Any) -> None:
    name = getattr(wrapper, "parameter_name", "weight")
    vars(wrapper.get_base_layer()).setdefault(ADAPTERS, {})[name] = wrapper


def install(wrapper: Any) -> None:
    """The module that it wraps now reads the adapter itself."""
    register(wrapper)
    replace_forward(wrapper, _pass_through)


def _pass_through(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if "adapter_names" in kwargs:
        raise ValueError("The invariant stack does not cover adapter_names. Use one adapter.")
    return wrapper.base_layer(*args, **kwargs)


def active(module: Any, name: str = "weight") -> tuple[Any, str] | None:
    """The wrapper and the name of the adapter that now changes one parameter of `module`."""
    wrapper = vars(module).get(ADAPTERS, {}).get(name)
    if wrapper is None or wrapper.disable_adapters or wrapper.merged:
        return None
    return next(((wrapper, it) for it in wrapper.active_adapters if it in wrapper.lora_A), None)


def factors(module: Any, name: str, fetch: Callable[[Tensor], Tensor]) -> Factors | None:
    """`fetch` gives a parameter's value, whole and in the dtype to compute in."""
    if not (found := active(module, name)):
        return None
    wrapper, adapter = found
    a, b = fetch(wrapper.lora_A[adapter].weight), fetch(wrapper.lora_B[adapter].weight)
    if origin(type(wrapper)) == PARAMETER:
        count = wrapper.num_experts
        a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
        if compat.is_transposed(module):
            a, b = b.mT, a.mT
    return Factors(a, b, wrapper.scaling[adapter])


def merged(module: Any, name: str, fetch: Callable[[Tensor], Tensor]) -> Tensor:
    weight = fetch(getattr(module, name))
    found = factors(module, name, lambda it: fetch(it).to(weight.dtype))
    return weight if found is None else found.merged(weight)


def uncovered(path: str, wrapper: Any) -> Iterator[str]:
    adapters = [it for it in wrapper.active_adapters if it in wrapper.lora_A]
    base, stacked = wrapper.get_base_layer(), origin(type(wrapper)) == PARAMETER
    gaps = {
        "several active adapters": len(adapters) > 1,
        "merged adapters that are disabled": wrapper.merged and wrapper.disable_adapters,
        "target_parameters outside routers and experts": stacked
        and not type(base).__name__.lower().endswith(("router", "experts")),
        "this release of PEFT on experts": stacked
        and wrapper.get_param().dim() == 3
        and getattr(wrapper, "_did_swap_in_out_features", False) == compat.is_transposed(base),
    }
    for adapter in adapters:
        parts = wrapper.lora_A[adapter], wrapper.lora_B[adapter]
        gaps |= {
            "lora_dropout": getattr(wrapper.lora_dropout[adapter], "p", 0),
            "DoRA or another variant of LoRA": adapter in wrapper.lora_variant,
            "lora_bias": parts[1].bias is not None,
            "adapters that FSDP wraps by themselves": {*map(type, parts)} != {torch.nn.Linear},
        }
    for gap in (gap for gap, present in gaps.items() if present):
        yield f"{path}: the invariant stack does not cover {gap}. Use plain LoRA, and FSDP2."
