import sys
from enum import StrEnum
from typing import Annotated

import typer

from certify.cli.common import FolderArgument, JsonOption, print_json
from certify.report import REPORT_FILE

UNCHECKED = "The signature has not been checked: `certify verify` does that."


class Format(StrEnum):
    TEXT = "text"


def show(
    folder: FolderArgument,
    format: Annotated[Format, typer.Option(help="How to lay the report out.")] = Format.TEXT,
    as_json: JsonOption = False,
) -> None:
    """Print a run's report, whatever its verdict, without checking its signature."""
    from rich.console import Console

    from certify.report.read import parse_report, read_file, require_folder
    from certify.report.text import print_report

    require_folder(folder)
    report = parse_report(read_file(folder, REPORT_FILE))
    if as_json:
        print_json(report.model_dump())
    else:
        print_report(report, folder, Console())
    print(UNCHECKED, file=sys.stderr if as_json else sys.stdout, flush=True)
