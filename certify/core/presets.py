"""Model presets, found through an entry point so that `certify` imports no harness."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Each preset's name, and its Hugging Face config.json."""
    found: dict[str, dict[str, Any]] = {}
    for entry in entry_points(group="certify.models", name="presets"):
        found |= entry.load()
    return found
