"""Show a run's stages, as bars on a terminal and as plain lines in a log, and time them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich import progress
from rich.console import Console


class Display:
    def __init__(self, console: Console) -> None:
        self.console = console
        self.timings: dict[str, float] = defaultdict(float)
        self.prefix = ""  # Names the GRPO step.
        self._task: progress.TaskID | None = None
        self._bars = progress.Progress(
            progress.TextColumn("{task.description:<28}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        )

    def shown(self) -> AbstractContextManager:
        return self._bars if self.console.is_terminal else nullcontext()

    @contextmanager
    def stage(self, name: str, tokens: int | None = None, unit: str = "tokens") -> Iterator[None]:
        """A stage within another stops that one's clock."""
        label, outer = self.prefix + name, self._task
        if not self.console.is_terminal:
            self.console.out(label + (f" ({tokens:,} {unit})" if tokens else ""), highlight=False)
        self._task = task = self._bars.add_task(label, total=tokens)
        start, counted = time.monotonic(), sum(self.timings.values())
        try:
            yield
        finally:
            inner = sum(self.timings.values()) - counted
            self.timings[name] += time.monotonic() - start - inner
            self._task = outer
        self._bars.update(task, total=tokens or 1, completed=tokens or 1, visible=not self.prefix)

    def advance(self, tokens: int) -> None:
        if self._task is not None:
            self._bars.advance(self._task, tokens)
