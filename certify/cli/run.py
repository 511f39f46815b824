from pathlib import Path
from typing import Annotated

import typer

from certify.cli.common import JsonOption, KeyOption, console, print_error, print_json, print_text
from certify.cli.launch import FrameworkOption, LaunchArguments, resolve_launch
from certify.cli.launch import split_arguments as split_arguments
from certify.cli.output import Saved
from certify.core.errors import UsageError

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]",
        help="A config, a framework's recipe or the name of a built-in config, then overrides.",
        show_default=False,
    ),
]


def run(
    context: typer.Context,
    arguments: LaunchArguments = None,
    framework: FrameworkOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run's folder. Without it: a new one in reports/."),
    ] = None,
    key: KeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate, score, compare the bits and sign a report."""
    from certify.commands.run.signed import run_config
    from certify.loading import runnable
    from certify.report.schema import EXIT_CODES
    from certify.signing.saving import Unsaved
    from certify.views.run import verdict_page

    resolved = runnable(resolve_launch(context, arguments, framework))
    try:
        report, folder = run_config(resolved.config, out, key, console(stderr=True), resolved.notes)
    except UsageError as error:
        raise UsageError(f"{error}{resolved.origins(str(error))}") from None
    except Unsaved as error:
        print_text(verdict_page(error.report, error.folder or Path("(not saved)")), stderr=as_json)
        print_error(str(error))
        if as_json:
            print_json(error.report.model_dump(mode="json") | {"error": str(error)})
        raise typer.Exit(3) from None
    print_text(verdict_page(report, folder), stderr=as_json)
    if as_json:
        print_json(report.model_dump(mode="json"))
    raise Saved(EXIT_CODES[report.verdict])
