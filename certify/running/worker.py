"""The controller's conversation with worker processes."""

import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Concatenate, ParamSpec, Protocol

from certify.core.errors import Inconclusive, UsageError
from certify.protocol import Progress
from certify.report import LOGS_FOLDER

P = ParamSpec("P")
POLL_SECONDS = 0.5
# In a dump of stacks: a thread that waits for other ranks, in its innermost frame or the next.
IN_COLLECTIVE = re.compile(r'first\):\n(.+\n)? +File ".*(distributed|communication)\w*\.py"')


class Handle(Protocol):
    """A `Process`, here or on another node."""

    def exit_code(self, patience: float = 0) -> int | None: ...
    def log_stack(self) -> str | None: ...
    def kill(self) -> None: ...


class Worker:
    def __init__(self, name: str, connection: Connection, process: Handle) -> None:
        self.name, self.connection, self.process = name, connection, process

    def send(
        self,
        target: str | None,
        method: Callable[Concatenate[Any, P], object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Call that method of one of the worker's objects, or with None, of its `Server`."""
        try:
            self.connection.send((target, method.__name__, args, kwargs))
        except OSError:
            raise self.death() from None

    def receive(self) -> tuple[str, Any]:
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            raise self.death() from None
        if kind == "refused":
            raise UsageError(value)
        if kind == "inconclusive":
            raise Inconclusive(value)
        if kind == "crashed":
            raise self.failure(f"crashed with {' '.join(value.split())[:400]}")
        return kind, value

    def close(self) -> None:
        if not self.connection.closed:
            with suppress(OSError):  # Another node's log may find no room here.
                self.process.kill()
            self.connection.close()

    def death(self) -> Inconclusive:
        code = self.process.exit_code(patience=5)
        if code is None:
            return self.failure("closed its connection")
        if code == -signal.SIGKILL:
            return self.failure("was killed by SIGKILL, most often for lack of memory")
        if code < 0:
            return self.failure(f"died of signal {-code} ({signal.strsignal(-code)})")
        return self.failure(f"exited with code {code}")

    def failure(self, what: str) -> Inconclusive:
        return Inconclusive(f"the {self.name} worker {what}; see {LOGS_FOLDER}/{self.name}.log")


def gather(workers: Sequence[Worker], timeout: float, progress: Progress) -> list[Any]:
    """Wait for each worker's result. The first one to fail ends the wait: the rest would hang."""
    pending = {worker.connection: worker for worker in workers}
    results = {}
    deadline = time.monotonic() + timeout
    while pending:
        ready = wait(list(pending), min(POLL_SECONDS, timeout))
        for worker in [worker for connection, worker in pending.items() if connection in ready]:
            try:
                kind, value = worker.receive()
            except Inconclusive:
                # A rank's death breaks the others' collectives, and they may say so first.
                _check_alive([other for other in workers if other is not worker])
                raise
            deadline = time.monotonic() + timeout
            if kind == "result":
                results[pending.pop(worker.connection)] = value
            elif worker is workers[0]:
                progress(value)
        if not ready:
            _check_alive(list(pending.values()))
            if time.monotonic() > deadline:
                raise _hang(list(pending.values()), timeout)
    return [results[worker] for worker in workers]


def _check_alive(workers: Sequence[Worker]) -> None:
    for worker in workers:
        # A child that it forked may keep the connection open after its death.
        if worker.process.exit_code() is not None:
            raise worker.death()


def _hang(workers: Sequence[Worker], timeout: float) -> Inconclusive:
    """Blame the workers that are not merely waiting for the others."""
    stuck = [it for it in workers if not IN_COLLECTIVE.search(it.process.log_stack() or "")]
    first, *others = stuck or workers
    also = f", nor did {', '.join(it.name for it in others)}" if others else ""
    return first.failure(f"made no progress for {timeout:g} s (timeout){also}")
