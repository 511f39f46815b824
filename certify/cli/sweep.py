from pathlib import Path
from typing import Annotated

import typer

from certify.cli import common
from certify.cli.common import Format, FormatOption, JsonOption, KeyOption
from certify.cli.launch import split_arguments
from certify.cli.output import Saved


def sweep(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] key=a,b [key=c,d ...]",
            help="As for run, with commas between a key's values.",
            show_default=False,
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The sweep's folder; an earlier one resumes. Without it: a new one in reports/.",
        ),
    ] = None,
    key: KeyOption = None,
    form: FormatOption = Format.TEXT,
    as_json: JsonOption = False,
) -> None:
    """Run every combination of some settings, and print one table."""
    from certify.commands.sweep.runner import Runner
    from certify.views.sweep import save_tables, sweep_page

    common.require_one_format(form, as_json)
    runner = Runner(*split_arguments(arguments), out, key, common.console(stderr=True))
    result = runner.run(save_tables)
    if as_json:
        common.print_text(sweep_page(result), stderr=True)
        common.print_json(result.document())
    else:
        common.print_formatted(sweep_page(result), form, "sweep")
    raise Saved(result.exit_code)
