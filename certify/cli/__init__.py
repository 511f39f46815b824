"""The command line. Each command has a module, and imports what is heavy only when it runs."""

import gc
import io
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from certify.cli.bench import bench
from certify.cli.check import check
from certify.cli.common import print_json
from certify.cli.compare import compare
from certify.cli.diff import diff
from certify.cli.explain import explain
from certify.cli.kernels import kernels
from certify.cli.keygen import keygen
from certify.cli.run import run
from certify.cli.show import show
from certify.cli.sign import sign
from certify.cli.verify import verify
from certify.errors import Inconclusive, UsageError
from certify.report.printable import printable

# Click's own UsageError, which newer Typers keep in a private copy of Click.
ParseError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for command in run, check, explain, verify, compare, diff, show, kernels, bench, keygen, sign:
    app.command()(command)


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
    """Run a command and return its exit code. A crash must never read as a verdict (0 or 1)."""
    group = typer.main.get_command(app)
    try:
        # Not `app()`, which exits 1 on a closed pipe or an unexpected end of input.
        with group.make_context("certify", list(arguments)) as context:
            group.invoke(context)
        return 0
    except typer.Exit as done:
        return done.exit_code
    except ParseError as error:
        code, message = 2, f"{error.format_message()} See `certify --help`."
    except UsageError as error:
        code, message = 2, str(error)
    except Inconclusive as error:
        code, message = 3, str(error)
    except KeyboardInterrupt:
        code, message = 3, "interrupted"
    except (BrokenPipeError, SystemExit) as error:
        # Rich turns a closed pipe into exit 1.
        if isinstance(error, SystemExit) and not isinstance(error.__context__, BrokenPipeError):
            raise
        sys.stdout = None  # Or Python would flush it again on the way out.
        return 3
    except Exception as error:
        for line in traceback.format_exc().splitlines():
            print(printable(line), file=sys.stderr)
        code, message = 3, f"unexpected {type(error).__name__}: {error}"
    print("error:", *map(printable, message.split()), file=sys.stderr)
    if "--json" in arguments:
        print_json({"error": message})
    return code


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # A gate's time is nearly all imports. Spare it collections among them, and one at exit.
    gc.set_threshold(100_000)
    code = execute(sys.argv[1:])
    gc.freeze()
    sys.exit(code)
