"""Options and output that the commands share."""

import json
import sys
from enum import StrEnum
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from certify.cli.output import announce, still_read
from certify.core.errors import UsageError
from certify.core.wording import printable

if TYPE_CHECKING:
    from rich.console import Console

    from certify.views.page import Page

Value = TypeVar("Value")


# The fields that sum a document up.
HEADLINES = ("verified", "passed", "regression", "verdict")


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    HTML = "html"
    JUNIT = "junit"
    CSV = "csv"


FormatOption = Annotated[Format, typer.Option("--format", help="How to lay the result out.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
KeyOption = Annotated[
    Path | None,
    typer.Option(
        "--key",
        metavar="FILE",
        help="The private key. Without it: CERTIFY_SIGNING_KEY, then this user's own key.",
    ),
]
TrustFiles = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Public keys to trust. Without it, this user's own."),
]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]


def print_json(document: object) -> None:
    """Print plain data as ASCII, so that no control character reaches a terminal."""
    if isinstance(document, dict):
        fields = (f"{name}: {json.dumps(document[name])}" for name in HEADLINES if name in document)
        announce(", ".join(fields))
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


def print_error(message: str) -> None:
    print("error:", *map(printable, message.split()), file=sys.stderr)


def require_one_format(form: Format, as_json: bool) -> None:
    if as_json and form != Format.TEXT:
        raise UsageError(f"--json and --format {form} both ask for stdout. Pass one of them.")


def once(option: str, values: list[Value] | None) -> Value | None:
    """A gate's option that takes one value. Were the last to win, the others would go unchecked."""
    if values and len(values) > 1:
        raise UsageError(f"{option} is given {len(values)} times, and takes one value. Keep one.")
    return values[0] if values else None


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr)


def print_text(page: "Page", stderr: bool = False) -> None:
    from certify.views.text import print_page

    print_page(page, console(stderr))


def print_formatted(page: "Page", form: Format, command: str) -> None:
    """Each format imports only what it needs."""
    announce(page.headline)
    match form:
        case Format.TEXT:
            print_text(page)
        case Format.MARKDOWN:
            from certify.views.markdown import markdown

            sys.stdout.write(markdown(page))
        case Format.HTML:
            from certify.views.html import html

            sys.stdout.write(html(page))
        case Format.JUNIT:
            from certify.views.junit import junit

            sys.stdout.write(junit(page, command))
        case Format.CSV:
            from certify.views.tables import record_table, write_csv

            chunks = page.table or [record_table(page.records)]
            write_csv(takewhile(lambda _: still_read(), chunks), sys.stdout)
    sys.stdout.flush()
