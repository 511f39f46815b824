"""Read and patch an engine's insides, for its `compat`. A release that lacks one is refused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

from certify.protocol import UsageError


@dataclass(frozen=True)
class Seams:
    release: Callable[[], str]  # The installed one's name.
    remedy: str

    def require(self, owner: object, *names: str) -> None:
        for name in names:
            if not hasattr(owner, name):
                where = getattr(owner, "__name__", type(owner).__name__)
                lack = f"{self.release()} has no {name} in {where}"
                raise UsageError(f"{lack}, which certify relies on. {self.remedy}")

    def replace(self, owner: object, name: str, value: Any) -> None:
        self.require(owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls to `wrapper`, with the original function as their first argument."""
        self.require(owner, name)
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kw: wrapper(original, *args, **kw)))

    @contextmanager
    def patched(self, owner: object, name: str, value: Any) -> Iterator[None]:
        self.require(owner, name)
        own, original = name in vars(owner), getattr(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, original) if own else delattr(owner, name)
