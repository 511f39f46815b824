"""OmegaConf's ${...}, resolved only where a value is asked for."""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import omegaconf
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from certify.config.tree import Tree
from certify.core.maps import Key, find, leaves

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
RESOLVERS = (*ARITHMETIC, "oc.env", "oc.select")
MAX_DEPTH = 32
MAX_TEXT = 10_000  # With every reference expanded.
REFERENCE = re.compile(r"\$\{\s*(\.*)([^\s${}:\[,'\"]*)\s*(:?)")
SELECT = re.compile(r"oc\.select\s*:\s*['\"]?")  # Its first argument is a reference.


class Unresolved(ValueError):
    """Why a value cannot be had."""


def resolve(tree: Tree, key: Key) -> Any:
    """The value at `key`. OmegaConf sees only what that refers to."""
    # Hydra, and so NeMo RL, pins OmegaConf 2.3. Later releases deprecate its name for this.
    old = omegaconf.__version__.startswith("2.3.")
    register = getattr(OmegaConf, "register_new_resolver" if old else "register_resolver")
    for name, function in ARITHMETIC.items():
        if not OmegaConf.has_resolver(name):
            register(name, partial(_calculate, function))
    needed: Tree = {}
    _gather(tree, key, needed, (), MAX_TEXT)
    try:
        node = OmegaConf.create(needed)
        for name in key:
            node = node[name]
        if OmegaConf.is_config(node):
            return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, RecursionError) as error:
        raise Unresolved(str(error).splitlines()[0].rpartition("interpolation: ")[2]) from None
    return node


def _gather(tree: Tree, key: Key, needed: Tree, chain: tuple[Key, ...], room: int) -> int:
    """Copy what `key` needs, and return the room left: OmegaConf itself has no limits."""
    if key in chain or len(chain) > MAX_DEPTH:
        raise Unresolved(f"{'.'.join(key)} refers to itself, or over {MAX_DEPTH} levels deep")
    # A reference may lead into a list, or through another reference.
    while len(key) > 1 and not isinstance(find(tree, key[:-1], {}), dict):
        key = key[:-1]
    for leaf, value in leaves(find(tree, key, {}), key):
        parent = needed
        for name in leaf[:-1]:
            parent = parent.setdefault(name, {})
        parent[leaf[-1]] = value
        if (room := room - len(str(value)) - 1) < 0:
            raise Unresolved(f"it expands past the limit of {MAX_TEXT:,} characters")
        for dots, path, colon in REFERENCE.findall(SELECT.sub("", str(value))):
            if colon and path not in RESOLVERS:
                raise Unresolved(f"{path} is not one of the resolvers {', '.join(RESOLVERS)}")
            if not colon:
                start = leaf[: -len(dots)] if dots else ()
                target = (*start, *filter(None, path.split(".")))
                room = _gather(tree, target, needed, (*chain, key), room)
    return room


def _calculate(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        raise TypeError(f"{first!r:.40} and {second!r:.40} are not both numbers")
    return function(first, second)
