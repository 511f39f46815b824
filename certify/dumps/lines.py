"""A line of JSON Lines."""

import re
from typing import Any

from pydantic_core import from_json

from certify.core.errors import UsageError
from certify.core.textfile import MIB

MAX_LINE = 128 * MIB  # Room for a sequence of a million tokens.


def json_object(line: str) -> dict[str, Any]:
    try:
        # A sample's text, which is never used, may hold half of a surrogate pair. Escapes of
        # surrogates become those of private characters, which the parser takes.
        record = from_json(re.sub(r"\\u[dD]", r"\\ue", line), cache_strings=False)
    except ValueError as error:
        if line in ("[", "{"):
            raise UsageError("the JSON is indented. Write one sample a line.") from None
        raise UsageError(
            f"invalid JSON: {str(error).replace('line 1 ', '')}. A dump has one whole "
            "object a line. If the run is still writing this file, leave it out."
        ) from None
    if not isinstance(record, dict):
        raise UsageError(f"found {type(record).__name__}, not an object. Write one sample a line.")
    return record
