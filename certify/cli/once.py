"""Options of a gate that take one value. Were the last to win, the others would go unchecked."""

from pathlib import Path
from typing import Annotated, TypeVar

import typer

from certify.core.errors import UsageError

Value = TypeVar("Value")

TrustFiles = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Public keys to trust. Without it, this user's own."),
]


def once(option: str, values: list[Value] | None) -> Value | None:
    if values and len(values) > 1:
        raise UsageError(f"{option} is given {len(values)} times, and takes one value. Keep one.")
    return values[0] if values else None
