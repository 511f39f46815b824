"""Everything that we rely on inside Megatron-Core, each checked before it is used.

Import this before Megatron itself, so that a missing or other release is refused by name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from certify.protocol import UsageError
from harnesses.limits.megatron import VERSION, check_version


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise UsageError(
                f"This megatron-core has no {name} in "
                f"{getattr(owner, '__name__', type(owner).__name__)}, which certify relies on. "
                f"Install the release {VERSION}."
            )


@contextmanager
def patched(owner: object, name: str, value: Any) -> Iterator[None]:
    require(owner, name)
    own, original = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original) if own else delattr(owner, name)


check_version()
