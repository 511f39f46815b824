"""Run a sweep's cells in turn. No cell's end stops the others, but a signal does."""

import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from certify.commands.run.signed import run_config
from certify.commands.sweep.folder import Stale, earlier_run, open_folder, set_aside, write_stamp
from certify.commands.sweep.grid import Point, grid
from certify.commands.sweep.result import Cell, Sweep
from certify.commands.sweep.stamp import Stamper
from certify.core.errors import Inconclusive, UsageError
from certify.core.resolved import Resolved
from certify.core.wording import printable
from certify.loading import resolve, runnable
from certify.report.folder import default_folder
from certify.report.schema import EXIT_CODES
from certify.running.launchers import Rendezvous
from certify.running.signals import STOPS, interruptible
from certify.running.support import check_config
from certify.signing.authenticate import SignedRun, authenticate
from certify.signing.keys import signing_key
from certify.signing.saving import Unsaved
from certify.signing.trust import TrustedKey


class Runner:
    def __init__(
        self,
        config: str | None,
        overrides: Sequence[str],
        out: Path | None,
        key_file: Path | None,
        console: Console,
    ) -> None:
        """What is wrong with the whole sweep raises `UsageError`, and leaves no folder."""
        points = grid(overrides)
        if Rendezvous.find():
            raise UsageError(
                "sweep starts each cell's ranks itself, on this node. Start it without torchrun or "
                "srun, or launch `certify run` once for each cell."
            )
        self.configs = [_resolve(config, point) for point in points]
        if isinstance(first := self.configs[0], str) and self.configs.count(first) == len(points):
            raise UsageError(first)
        self.key_file, self.console = key_file, console
        self.signer = TrustedKey(signing_key(key_file).public_key())
        self.sweep = Sweep(out or default_folder("sweep"), list(map(Cell, points)))
        open_folder(self.sweep.folder)

    def run(self, save: Callable[[Sweep], None]) -> Sweep:
        """`save` is called as the sweep goes, so that what it writes outlives a SIGKILL."""
        sweep = self.sweep
        self._say(f"{len(sweep.cells)} cells, into {sweep.folder}")
        with interruptible() as interruptions, _signals() as signalled:
            try:
                stamper = Stamper()
                for index, resolved in enumerate(self.configs):
                    save(sweep)
                    point = sweep.cells[index].point
                    labels = " ".join(map("=".join, point.labels.items()))
                    self._say(f"[{index + 1}/{len(sweep.cells)}] {labels}", style="bold")
                    sweep.record(index, *self._cell(point, resolved, stamper))
                    self._say(f"[{index + 1}/{len(sweep.cells)}] {_outcome(sweep.cells[index])}")
                    if signalled():
                        raise KeyboardInterrupt
            except KeyboardInterrupt:
                sweep.interrupted = True
            interruptions.hold()
            save(sweep)
        return sweep

    def _cell(
        self, point: Point, resolved: Resolved | str, stamper: Stamper
    ) -> tuple[Cell, SignedRun | None]:
        folder = self.sweep.folder / point.name
        try:
            if isinstance(resolved, str):
                raise UsageError(resolved)
            run, folder, reused = self._run(resolved, folder, stamper)
        except Unsaved as error:
            return Cell(point, 3, error.report.verdict, str(error), error.folder), None
        except UsageError as error:
            origins = "" if isinstance(resolved, str) else resolved.origins(str(error))
            return Cell(point, 2, None, f"{error}{origins}"), None
        except (Inconclusive, OSError) as error:
            return Cell(point, 3, "INCONCLUSIVE", str(error)), None
        verdict = run.report.verdict
        return Cell(point, EXIT_CODES[verdict], verdict, None, folder, run.report, reused), run

    def _run(
        self, resolved: Resolved, folder: Path, stamper: Stamper
    ) -> tuple[SignedRun, Path, bool]:
        """The cell's run, its folder, and whether it was there already."""
        check_config(resolved.config, probe=False)
        stamp = stamper.stamp(resolved)
        if os.path.lexists(folder):
            try:
                return earlier_run(folder, stamp, self.signer), folder, True
            except Stale as why:
                self._say(f"running it again: {why}")
                set_aside(folder)
        _, folder = run_config(resolved.config, folder, self.key_file, self.console, resolved.notes)
        run = authenticate(folder, [self.signer])
        write_stamp(folder, stamp, run.report)
        return run, folder, False

    def _say(self, text: str, style: str | None = None) -> None:
        self.console.out(printable(text), style=style, highlight=False)


def _resolve(config: str | None, point: Point) -> Resolved | str:
    """The cell's config, or why it is refused."""
    try:
        return runnable(resolve(config, point.overrides))
    except UsageError as error:
        return str(error)


def _outcome(cell: Cell) -> str:
    if cell.error:
        return f"{cell.verdict or 'refused'}: {' '.join(cell.error.split())}"
    return f"{cell.verdict}{', from an earlier sweep' * cell.reused}"


@contextmanager
def _signals() -> Iterator[Callable[[], bool]]:
    """Whether a stop has arrived. A run takes it for its own, and ends with a report."""
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def signalled() -> bool:
        with suppress(BlockingIOError):
            return not set(STOPS).isdisjoint(ours.recv(4096))
        return False

    with ours, theirs:
        previous = signal.set_wakeup_fd(theirs.fileno())
        try:
            yield signalled
        finally:
            signal.set_wakeup_fd(previous)
