"""What the built-in engines can run, found through an entry point."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any


@cache
def engine_limits() -> dict[str, Any]:
    """Each engine's name, and its `harnesses.limits.Limits`. They import no torch."""
    found: dict[str, Any] = {}
    for entry in entry_points(group="certify.models", name="limits"):
        found |= entry.load()
    return found


@cache
def limits_of(engine: str) -> Any:
    """None for an engine from elsewhere. A built-in one may be named as package.module:Class."""
    registered = entry_points(group="certify.harnesses", value=engine)
    return engine_limits().get(next((it.name for it in registered), engine))
