"""Phrases that messages share."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence


def suggestion(found: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest valid name. Empty if none is."""
    names = {name.lower(): name for name in valid}
    near = difflib.get_close_matches(found.lower(), names, n=1)
    return f" Did you mean {names[near[0]]}?" if near else ""


def printable(text: str) -> str:
    """Spell out control characters, line breaks and direction overrides as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shown(value: object) -> str:
    """A user's value on one short line, with control characters escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return printable(text if len(text) <= 60 else text[:57] + "...")


def spelt(value: object) -> str:
    """A value as an override gives it."""
    return value if isinstance(value, str) and re.fullmatch(r"[\w./:-]+", value) else shown(value)


def ranges(numbers: set[int]) -> str:
    """Such as "1-320, 512"."""
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def some(names: Sequence[str], most: int) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + f", and {more:,} more" * (more > 0)
