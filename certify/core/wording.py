"""Phrases that error messages share."""

import difflib
import json
import re
from collections.abc import Iterable


def suggestion(found: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest valid name. Empty if none is."""
    names = {name.lower(): name for name in valid}
    near = difflib.get_close_matches(found.lower(), names, n=1)
    return f" Did you mean {names[near[0]]}?" if near else ""


def shown(value: object) -> str:
    """A user's value on one short line, with control characters escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    text = text if len(text) <= 60 else text[:57] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def spelt(value: object) -> str:
    """A value as an override gives it."""
    return value if isinstance(value, str) and re.fullmatch(r"[\w./:-]+", value) else shown(value)
