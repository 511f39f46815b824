"""Time a config's stacks without certifying them."""

import shutil
import sys
import tempfile
from pathlib import Path

from rich.console import Console

from certify.commands.bench.measure import measure
from certify.core.errors import Inconclusive, UsageError
from certify.core.schema import Config
from certify.report import LOGS_FOLDER
from certify.report.bench import Bench
from certify.running.display import Display
from certify.running.launchers import JoinedLaunchers, Launch, Launchers, serve_as_agent
from certify.running.signals import interruptible


def bench_config(config: Config, console: Console) -> Bench:
    """The workers' logs are kept only after a crash. Ranks behave as under `run_config`."""
    launch, display = Launch.find(), Display(console)
    with interruptible():
        if launch and launch.rank:
            sys.exit(serve_as_agent(launch, config))
        launchers = JoinedLaunchers(launch, config) if launch else Launchers()
        folder, exit_code, crashed = Path(tempfile.mkdtemp(prefix="certify-bench-")), 3, False
        try:
            (folder / LOGS_FOLDER).mkdir()
            with display.shown():
                bench = measure(config, folder / LOGS_FOLDER, display, launchers)
            exit_code = 0
            return bench
        except UsageError:
            exit_code = 2
            raise
        except Inconclusive as error:
            crashed = True
            raise Inconclusive(f"{error} in {folder}") from None
        finally:
            launchers.finish(exit_code)
            if not crashed:
                shutil.rmtree(folder)
