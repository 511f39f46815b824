from typing import Annotated

import typer

from certify.cli import common
from certify.cli.common import FolderArgument, Format, FormatOption, JsonOption, TrustFiles
from certify.core.errors import UsageError


def verify(
    folder: FolderArgument,
    trust: TrustFiles = None,
    commit: Annotated[
        list[str] | None,
        typer.Option(metavar="SHA", help="The commit that ran, with a clean tree."),
    ] = None,
    configs: Annotated[
        list[str] | None, typer.Option("--config", metavar="CONFIG", help="The config that ran.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="An override of --config, as for `run`."),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A value in the report, such as device=cuda."),
    ] = None,
    max_tax: Annotated[
        list[str] | None,
        typer.Option(metavar="[WORK=]RATIO", help="The most time against stock, as decode=1.02."),
    ] = None,
    form: FormatOption = Format.TEXT,
    as_json: JsonOption = False,
) -> None:
    """Check a run's signature, recount its evidence, and exit 0 only if it passed."""
    from certify.report.read import require_folder
    from certify.signing.asked import AskedRun
    from certify.signing.bounds import TaxBound
    from certify.signing.requirements import Gate, Requirement
    from certify.signing.verification import verify_folder
    from certify.views.verification import verification_page

    common.require_one_format(form, as_json)
    require_folder(folder)
    config = common.once("--config", configs)
    if config == "":
        raise UsageError("--config is empty. Name a file, or one of the ready configs.")
    if overrides and config is None:
        raise UsageError("--set overrides a config. Name that with --config, or use --require.")
    asked = None if config is None else AskedRun.read(config, overrides or ())
    requirements = tuple(map(Requirement.parse, require or ()))
    bounds = tuple(map(TaxBound.parse, max_tax or ()))
    gate = Gate(common.once("--commit", commit), asked, requirements, bounds)
    result = verify_folder(folder, gate, common.once("--trust", trust))
    if as_json:
        common.print_json(result.model_dump())
    else:
        common.print_formatted(verification_page(result, folder), form, "verify")
    raise typer.Exit(0 if result.verified else 1)
