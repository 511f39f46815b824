"""Replace a module's forward pass, and tell afterwards whose it is."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from certify.protocol import UsageError


class Invariant(partial):
    """Marks a function as ours, also in a deep copy of its model."""


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """`forward` takes the module first."""
    module.forward = Invariant(forward, module)


def is_replaced(owner: Any, method: str = "forward") -> bool:
    return isinstance(vars(owner).get(method), Invariant)


def is_patched(module: Any) -> bool:
    return "forward" in vars(module) and not is_replaced(module)


def _origin(kind: type) -> str:
    """The full name of the class that defines a module type's forward pass.

    A subclass that keeps it computes the same, and so does the subclass that FSDP2 makes.
    """
    written = (it for it in kind.__mro__ if FSDPModule not in it.__bases__)
    owner = next(it for it in written if "forward" in vars(it))
    return f"{owner.__module__}.{owner.__name__}"


origin: Callable[[type], str] = cache(_origin)


def is_one_of(module: Any, *kinds: type) -> bool:
    return isinstance(module, kinds) and origin(type(module)) in map(origin, kinds)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def unknown(path: str, module: Any) -> str:
    kind = type(module)
    return (
        f"{path or 'The model'} is a {kind.__module__}.{kind.__name__}, which the invariant stack "
        "does not cover. Use the engine's own module, and merge any adapter into its weights."
    )


def patched_over(path: str) -> str:
    return f"{path} has a patched forward pass, which the kernels cannot keep. Remove the patch."


def lacking(path: str) -> str:
    return f"{path} does not run the invariant kernels. Call make_invariant after changing it."


def refuse(gaps: Iterable[str]) -> None:
    for gap in gaps:
        raise UsageError(gap)
