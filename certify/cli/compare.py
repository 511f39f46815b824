from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from certify.cli import common
from certify.cli.common import Format, FormatOption, JsonOption, TrustFiles
from certify.core.errors import UsageError


def compare(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR DIR [DIR ...]", help="Runs' folders, the oldest first."),
    ],
    require_same_bits: Annotated[
        bool, typer.Option("--require-same-bits", help="Exit 1 unless bits_digest is the same.")
    ] = False,
    base_commits: Annotated[
        list[str] | None,
        typer.Option(
            "--base-commit", metavar="SHA", help="The commit of the first run, with a clean tree."
        ),
    ] = None,
    trust: TrustFiles = None,
    form: FormatOption = Format.TEXT,
    as_json: JsonOption = False,
) -> None:
    """Say whether parity still holds, whether the bits moved, and what changed."""
    from certify.commands.compare.history import History, compare_runs
    from certify.report.read import InvalidReport, require_folder
    from certify.signing.authenticate import authenticate
    from certify.signing.requirements import other_source, require_full_hash
    from certify.signing.trust import trusted_keys
    from certify.views.comparison import history_page

    common.require_one_format(form, as_json)
    if len(folders) < 2:
        raise UsageError("compare needs two folders or more. `certify show DIR` prints one.")
    for folder in folders:
        require_folder(folder)
    base_commit = common.once("--base-commit", base_commits)
    require_full_hash("--base-commit", base_commit)
    trusted = trusted_keys(common.once("--trust", trust))
    runs, problems = [], []
    for folder in folders:
        try:
            runs.append(authenticate(folder, trusted, allow_retired=True))
        except InvalidReport as error:
            problems.append(f"{folder}: {error}")
    if base_commit is not None and not problems:
        problems = [f"{folders[0]}: {it}" for it in other_source(runs[0].report, base_commit)]
    if problems:
        history = History(problems=problems)
    else:
        names = list(map(str, folders))
        history = compare_runs(runs, names, same_bits=require_same_bits, self_signed=not trust)

    page = history_page(history)
    if form == Format.HTML and not problems:
        from certify.views.figures import history_figures

        page = replace(page, figures=history_figures(history, runs))
    if as_json:
        common.print_json(history.model_dump())
    else:
        common.print_formatted(page, form, "compare")
    raise typer.Exit(history.exit_code)
