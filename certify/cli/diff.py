from pathlib import Path
from typing import Annotated

import typer

from certify.cli.common import JsonOption, KeyOption, print_error, print_json, print_text
from certify.cli.output import Saved


def diff(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE [FILE ...]",
            help="Dumps of NeMo RL, slime or Miles, evidence files, folders of them, or tables.",
            show_default=False,
        ),
    ],
    columns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="generation=NAME,training=NAME[,mask=NAME]",
            help="Read these columns of any JSON Lines or Parquet table.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write a signed report to this folder.")
    ] = None,
    key: KeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the bits of the logprobs that a training run recorded."""
    from certify.commands.diff.files import read_dumps
    from certify.commands.diff.verdict import diff_batches
    from certify.dumps.table import parse_columns
    from certify.report.schema import EXIT_CODES
    from certify.views.diff import diff_page

    names = parse_columns(",".join(columns)) if columns else None
    result = diff_batches(read_dumps(files, names), out, key, names)
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        print_text(diff_page(result))
    if result.error:
        print_error(result.error)
        raise typer.Exit(3)
    raise (Saved if out else typer.Exit)(EXIT_CODES[result.verdict])
