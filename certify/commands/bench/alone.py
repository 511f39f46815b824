"""Time a config's stacks without certifying them."""

from rich.console import Console

from certify.commands.bench.measure import measure
from certify.core.schema import Config
from certify.report.bench import Bench
from certify.report.folder import temporary_logs
from certify.running.display import Display
from certify.running.launchers import launched
from certify.running.signals import interruptible


def bench_config(config: Config, console: Console) -> Bench:
    display = Display(console)
    with (
        interruptible(),
        launched(config) as launchers,
        temporary_logs("certify-bench-") as logs,
        display.shown(),
    ):
        return measure(config, logs, display, launchers)
