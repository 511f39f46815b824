"""The command line. Each command has a module, and imports what is heavy only when it runs."""

import errno
import gc
import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Annotated, Any, NoReturn

import typer

from certify.cli.bench import bench
from certify.cli.check import check
from certify.cli.common import print_error, print_json
from certify.cli.compare import compare
from certify.cli.diff import diff
from certify.cli.explain import explain
from certify.cli.kernels import kernels
from certify.cli.keygen import keygen
from certify.cli.launch import LaunchCommand
from certify.cli.output import Output, Saved, outlive_the_terminal
from certify.cli.run import run
from certify.cli.show import show
from certify.cli.sign import sign
from certify.cli.sweep import sweep
from certify.cli.verify import verify
from certify.core.errors import Inconclusive, UsageError
from certify.core.wording import printable

# Click's own UsageError, which newer Typers keep in a private copy of Click.
ParseError: Any = typer.BadParameter.__base__
# As text, since a worker's errors arrive as text.
NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
COMMANDS = run, sweep, check, explain, verify, compare, diff, show, kernels, bench, keygen, sign
for command in COMMANDS:
    app.command(cls=LaunchCommand if command in (run, check) else None)(command)


@app.callback(invoke_without_command=True)
def certify(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Certify that generation and training compute the same logprobs, bit for bit."""
    if version:
        from importlib import metadata

        print(f"certify {metadata.version('logprob-certify')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
        raise typer.Exit(2)


def execute(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code. Lost output never reads as a verdict (0 or 1)."""
    output = Output(sys.stdout)
    with redirect_stdout(output), redirect_stderr(Output(sys.stderr)):
        end = _invoke(arguments)
        output.flush()
        if output.error is None or end.exit_code == 2:
            return end.exit_code
        if output.reader_gone:
            return end.exit_code if isinstance(end, Saved) else 3
        result = f" The result was: {output.headline}" if output.headline else ""
        print_error(f"cannot write the output: {output.error.strerror}.{result}")
        return 3


def _invoke(arguments: Sequence[str]) -> typer.Exit:
    group = typer.main.get_command(app)
    try:
        # Not `app()`, which exits 1 on an unexpected end of input.
        with group.make_context("certify", list(arguments)) as context:
            group.invoke(context)
        return typer.Exit(0)
    except typer.Exit as done:
        return done
    except ParseError as error:
        code, message = 2, f"{error.format_message()} See `certify --help`."
    except UsageError as error:
        message = str(error)
        code = 3 if any(words in message for words in NO_ROOM) else 2
    except (Inconclusive, OSError) as error:
        code, message = 3, str(error)
    except KeyboardInterrupt:
        code, message = 3, "interrupted"
    except Exception as error:
        for line in traceback.format_exc().splitlines():
            print(printable(line), file=sys.stderr)
        code, message = 3, f"unexpected {type(error).__name__}: {error}"
    print_error(message)
    if "--json" in arguments:
        print_json({"error": message})
    return typer.Exit(code)


def main() -> NoReturn:
    outlive_the_terminal()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # A gate's time is nearly all imports. Spare it collections among them, and one at exit.
    gc.set_threshold(100_000)
    code = execute(sys.argv[1:])
    gc.freeze()
    # Python flushes both on the way out, and exits 120 if that fails.
    sys.stdout, sys.stderr = Output(sys.stdout), Output(sys.stderr)
    sys.exit(code)
