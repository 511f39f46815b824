"""What the built-in engines can run, found through an entry point as the presets are."""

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
def short_name(engine: str) -> str:
    """A registered engine may also be named as package.module:Class."""
    return next((it.name for it in entry_points(group="certify.harnesses", value=engine)), engine)
