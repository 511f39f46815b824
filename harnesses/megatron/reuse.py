"""Keep what cannot change while a job is scored: a small pass is mostly Python between launches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

T = TypeVar("T")
_kept: ContextVar[dict[Any, Any]] = ContextVar("kept")


@contextmanager
def reusing() -> Iterator[None]:
    """Enter this only while no weight can move, and no CUDA graph is captured."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def kept() -> dict[Any, Any]:
    """Where to keep a result. Outside `reusing`, it is forgotten at once."""
    return _kept.get({})


def reused(function: Callable[..., T]) -> Callable[..., T]:
    """Keep the function's results by its arguments, of which tensors count by identity."""

    @wraps(function)
    def call(*arguments: Any) -> T:
        results, key = kept(), (function, *arguments)
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return call
