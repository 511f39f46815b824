"""JSON whose errors name the file and the line."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from certify.core.errors import UsageError
from certify.core.textfile import MIB, read_text

_FILLED = re.compile(r"\S")


def json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value and its line: one for JSON, and many for JSON Lines."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _FILLED.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f" in the value that starts on line {line}" if error.lineno != line else ""
            raise UsageError(
                f"{path}, line {error.lineno}, column {error.colno}: invalid JSON{begun}: "
                f"{error.msg.removesuffix(' at')}. Check the quotes and brackets, that there is "
                "no comment or trailing comma, and that the file is whole."
            ) from None
        except (RecursionError, ValueError):
            raise UsageError(
                f"{path}, line {line}: the JSON nests too deeply, or a number has thousands of "
                "digits. Check that this is the right file."
            ) from None
        yield line, value


def read_object(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object. Bare `Infinity` and `NaN` are numbers."""
    values = [value for _, value in json_values(read_text(path, 256 * MIB), path)]
    if len(values) != 1 or not isinstance(values[0], dict):
        raise UsageError(f"{path} does not hold one JSON object. Copy or download it again.")
    return values[0]


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
