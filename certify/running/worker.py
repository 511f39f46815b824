"""The controller's handle on a worker process."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from certify.errors import Inconclusive, UsageError
from certify.protocol import Progress

SECRETS = ("CERTIFY_SIGNING_KEY",)
# OpenMP's long default spin makes a run ten times slower when other jobs share its cores.
DEFAULTS = {"PYTHONUNBUFFERED": "1", "GOMP_SPINCOUNT": "3000"}
POLL_SECONDS = 0.2


class Worker:
    def __init__(
        self,
        name: str,
        logs: Path,
        timeout: float,
        progress: Progress,
        python: str | None = None,
        environment: Mapping[str, str] = {},
    ) -> None:
        self.name, self.timeout, self.progress = name, timeout, progress
        self.log = logs / f"{name}.log"
        inherited = {key: value for key, value in os.environ.items() if key not in SECRETS}
        self.environment = DEFAULTS | inherited | dict(environment)
        self.connection, theirs = Pipe()
        with theirs, self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [python or sys.executable, "-Pm", "certify.running.serve", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self.environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: Any) -> None:
        try:
            self.connection.send((method, arguments))
        except OSError:
            raise self._died() from None

    def receive(self) -> Any:
        while True:
            kind, value = self._next_message()
            if kind == "result":
                return value
            if kind == "refused":
                raise UsageError(value)
            if kind == "crashed":
                raise self._failure(f"crashed with {' '.join(value.split())[:400]}")
            self.progress(value)

    def close(self) -> None:
        """Kill the worker and everything that it started. It holds nothing worth saving."""
        if self.connection.closed:
            return
        family = []
        with suppress(psutil.Error):
            family = psutil.Process(self.process.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        self.process.communicate()
        self.connection.close()

    def _next_message(self) -> tuple[str, Any]:
        deadline = time.monotonic() + self.timeout
        try:
            while not self.connection.poll(POLL_SECONDS):
                # A child that it forked may keep the connection open after its death.
                if self.process.poll() is not None:
                    raise self._died()
                if time.monotonic() > deadline:
                    self.process.send_signal(signal.SIGUSR1)
                    time.sleep(POLL_SECONDS)  # For it to write its stack to the log.
                    raise self._failure(f"made no progress for {self.timeout:g} s (timeout)")
            return self.connection.recv()
        except (EOFError, OSError):
            raise self._died() from None

    def _died(self) -> Inconclusive:
        try:
            code = self.process.wait(5)
        except subprocess.TimeoutExpired:
            return self._failure("closed its connection")
        if code == -signal.SIGKILL:
            return self._failure("was killed by SIGKILL, most often for lack of memory")
        if code < 0:
            return self._failure(f"died of signal {-code} ({signal.strsignal(-code)})")
        return self._failure(f"exited with code {code}")

    def _failure(self, what: str) -> Inconclusive:
        where = f"{self.log.parent.name}/{self.log.name}"
        return Inconclusive(f"the {self.name} worker {what}; see {where}")
