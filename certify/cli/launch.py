"""What `check` and `run` take: a config, overrides, and a framework's own arguments after `--`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from certify.core.resolved import Resolved

LaunchArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...] [-- ARGUMENTS]",
        help="A config, a framework's file or the name of a built-in config, then overrides. "
        "After -- come the arguments of the framework's launch script.",
        show_default=False,
    ),
]
FrameworkOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Whose settings these are: nemo-rl, verl, slime or trl."),
]


class LaunchCommand(TyperCommand):
    """Click drops `--`, and with it the border between our arguments and the framework's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            border = args.index("--")
            args, ctx.meta["theirs"] = args[:border], args[border + 1 :]
        return super().parse_args(ctx, args)


def split_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Tell the config from the overrides. A file's name may hold "=" too."""
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):
        return arguments[0], arguments[1:]
    return None, arguments or []


def resolve_launch(
    context: typer.Context, ours: list[str] | None, framework: str | None
) -> "Resolved":
    from certify.loading import resolve

    theirs = context.meta.get("theirs", [])
    config, overrides = split_arguments(ours)
    # With no framework in sight, `--` only ends the options.
    if not (ours or framework or any(word.startswith("--") for word in theirs)):
        config, theirs = split_arguments(theirs)
    return resolve(config, overrides, framework, theirs)
