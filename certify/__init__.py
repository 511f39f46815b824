"""Certify that generation and training compute the same logprobs, bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from certify.core.errors import UsageError

if TYPE_CHECKING:
    from certify.commands.diff.result import Diff
    from certify.commands.diff.tensors import compare_logprobs

__all__ = ["Diff", "UsageError", "compare_logprobs"]

# Every command imports this package, so these load only when they are asked for.
_MODULES = {
    "Diff": "certify.commands.diff.result",
    "compare_logprobs": "certify.commands.diff.tensors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'certify' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
