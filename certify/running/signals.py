"""Turn Ctrl-C and SIGTERM into an orderly end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """Not an `Exception`, so that no library's catch-all swallows it."""


class Interruptions:
    """Only the first signal interrupts, and none after `hold`: cleaning up always finishes."""

    def __init__(self) -> None:
        self.held = False

    def hold(self) -> None:
        self.held = True

    def handle(self, number: int, frame: FrameType | None) -> None:
        if not self.held:
            self.hold()
            raise Interrupted(f"the run was interrupted by {signal.Signals(number).name}")


@contextmanager
def interruptible() -> Iterator[Interruptions]:
    interruptions = Interruptions()
    # Under nohup, a hang-up stays ignored.
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    stops = [stop for stop in STOPS if not (nohup and stop == signal.SIGHUP)]
    previous = {stop: signal.signal(stop, interruptions.handle) for stop in stops}
    try:
        yield interruptions
    finally:
        for stop, handler in previous.items():
            signal.signal(stop, handler)
