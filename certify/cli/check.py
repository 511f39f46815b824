from typing import Annotated

import typer

from certify.cli.common import JsonOption, print_json, print_text


def check(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A NeMo RL recipe, or a certify config.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show each side's effective settings, and why they cannot be bitwise. Loads no model."""
    from certify.check.result import Check
    from certify.loading import resolve
    from certify.views.check import check_page

    result = Check(resolve(config, overrides or ()))
    if as_json:
        print_json(result.document())
    else:
        print_text(check_page(result))
    raise typer.Exit(0 if result.passed else 1)
