import typer

from certify.cli.common import JsonOption, print_json, print_text
from certify.cli.launch import FrameworkOption, LaunchArguments, resolve_launch
from certify.core.errors import UsageError


def check(
    context: typer.Context,
    arguments: LaunchArguments = None,
    framework: FrameworkOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each side's effective settings, and why they cannot be bitwise. Loads no model."""
    from certify.check.result import Check
    from certify.views.check import check_page

    if not (arguments or context.meta.get("theirs")):
        raise UsageError("There is nothing to check. Name a config, or a framework's settings.")
    result = Check(resolve_launch(context, arguments, framework))
    if as_json:
        print_json(result.document())
    else:
        print_text(check_page(result))
    raise typer.Exit(0 if result.passed else 1)
