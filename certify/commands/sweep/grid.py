"""From `key=a,b key=c,d` to the cells of a sweep."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from certify.config.tree import override_key, read_override
from certify.core.errors import UsageError
from certify.core.jsontext import json_digest
from certify.core.maps import find
from certify.core.wording import shown

MAX_CELLS = 200
MAX_NAME = 160  # Characters of a folder's name.


@dataclass(frozen=True)
class Point:
    """What sets one cell apart."""

    overrides: list[str]  # All of them, in the order in which they were given.
    labels: dict[str, str]  # The swept keys, and their values as they were written.
    settings: dict[str, Any]  # The same, as they are read.
    name: str  # Of its folder.


def grid(overrides: Sequence[str]) -> list[Point]:
    """The last key changes fastest. A key with one value holds in every cell."""
    if not overrides:
        raise UsageError("Nothing to sweep. List a key's values, like precision.dtype=bf16,fp32.")
    axes: dict[str, list[str]] = {}
    for override in overrides:
        if (key := ".".join(override_key(override))) in axes:
            raise UsageError(f"{key} is given twice. List its values once, like {key}=a,b.")
        axes[key] = _choices(override)
    if (cells := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise UsageError(f"The sweep has {cells:,} cells, and the limit is {MAX_CELLS}. Split it.")
    swept = [key for key, choices in axes.items() if len(choices) > 1] or list(axes)
    chosen = [dict(zip(axes, it, strict=True)) for it in itertools.product(*axes.values())]
    labels = [{key: it[key].partition("=")[2] for key in swept} for it in chosen]
    return [
        Point(list(it.values()), label, {key: _value(it[key]) for key in swept}, name)
        for it, label, name in zip(chosen, labels, _names(labels), strict=True)
    ]


def _choices(override: str) -> list[str]:
    """An override for each value. A comma in brackets or quotes is a part of its value."""
    if override.lstrip().startswith("~"):  # It removes a recipe's key.
        return [override]
    key, equals, text = override.partition("=")
    if not equals:
        raise UsageError(f"{shown(override)} is not key=a,b. Put no space after a comma.")
    pieces, choices = text.split(","), list[str]()
    if len(pieces) > 10 * MAX_CELLS:
        raise UsageError(f"{key} has more values than the limit of {MAX_CELLS} cells. Split it.")
    start = 0
    for end in range(1, len(pieces) + 1):
        value = ",".join(pieces[start:end]).strip()
        try:
            read_override(f"{key}={value}")
        except UsageError:
            if end == len(pieces):
                raise
            continue
        if not value and len(pieces) > 1:
            raise UsageError(
                f"{shown(override)} has an empty value. Put no space after a comma, and write "
                "null for no value."
            )
        if f"{key}={value}" in choices:
            raise UsageError(f"{shown(override)} lists {shown(value)} twice. Keep one.")
        choices.append(f"{key}={value}")
        start = end
    return choices


def _value(override: str) -> Any:
    if "=" not in override:
        return None
    value = find(read_override(override)[0], override_key(override))
    # JSON has no infinity, which is what 1e999 reads as.
    return override.partition("=")[2] if "Infinity" in shown(value) else value


def _names(labels: Sequence[dict[str, str]]) -> Iterator[str]:
    """Safe and distinct, even where case does not count. More values rename no earlier cell."""

    def safe(text: str) -> str:
        return re.sub(r"[^\w.]+", "-", text, flags=re.ASCII).strip("-.") or "none"

    names = [",".join(f"{safe(k)}={safe(v)}" for k, v in it.items())[:MAX_NAME] for it in labels]
    uses = Counter(name.lower() for name in names)
    for name, label in zip(names, labels, strict=True):
        yield name if uses[name.lower()] == 1 else f"{name}-{json_digest(label)[:8]}"
