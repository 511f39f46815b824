"""Nested maps, whose keys are paths."""

from collections.abc import Iterator
from typing import Any

Key = tuple[str, ...]


def nested(key: Key, value: Any) -> Any:
    return {key[0]: nested(key[1:], value)} if key else value


def merge(base: Any, change: Any) -> Any:
    """Maps merge, and anything else replaces."""
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return base | {name: merge(base.get(name), value) for name, value in change.items()}


def find(tree: Any, key: Key, default: Any = None) -> Any:
    for name in key:
        if not isinstance(tree, dict) or name not in tree:
            return default
        tree = tree[name]
    return tree


def leaves(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from leaves(value, (*key, name))
    else:
        yield key, tree
