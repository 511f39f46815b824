"""The variables that switch a plugin on. Every process of an engine imports this."""

import os


def is_on(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{variable}={value} is not understood. Use 1 or 0.")
    return value == "1"


def count(variable: str) -> int | None:
    value = os.environ.get(variable)
    if value and not (value.isdecimal() and int(value)):
        raise ValueError(f"{variable}={value} is not a count. Use 1, 2, 4, ...")
    return int(value) if value else None
