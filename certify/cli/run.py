"""`certify run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from certify.cli.common import JsonOption, KeyOption, print_json

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]",
        help="A config file or the name of a built-in one, then overrides.",
        show_default=False,
    ),
]


def split_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Tell the config from the overrides. A file's name may hold "=" too."""
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):
        return arguments[0], arguments[1:]
    return None, arguments or []


def run(
    arguments: ConfigArguments = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run's folder. Without it: a new one in reports/."),
    ] = None,
    key: KeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate, score, compare the bits and sign a report."""
    from rich.console import Console

    from certify.config.load import load_config
    from certify.report.schema import EXIT_CODES
    from certify.running.run import run_config
    from certify.views.text import print_verdict

    config = load_config(*split_arguments(arguments))
    report, folder = run_config(config, out, key, Console(stderr=True))
    print_verdict(report, folder, Console(stderr=as_json))
    if as_json:
        print_json(report.model_dump(mode="json"))
    raise typer.Exit(EXIT_CODES[report.verdict])
