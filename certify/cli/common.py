"""Options and output that the commands share."""

import json
from pathlib import Path
from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
KeyOption = Annotated[
    Path | None,
    typer.Option(
        "--key",
        metavar="FILE",
        help="The private key. Without it: CERTIFY_SIGNING_KEY, then this user's own key.",
    ),
]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]


def print_json(document: object) -> None:
    """Print plain data as ASCII, so that no control character reaches a terminal."""
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)
