"""One worker's operating-system process, on this node."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

import psutil

# Code under test never sees the key, and an engine never mistakes the launcher's ranks for its own.
WITHHELD = re.compile(r"CERTIFY_SIGNING_KEY|TORCHELASTIC_.*|(LOCAL_)?(RANK|WORLD_SIZE)")
DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    # OpenMP's long default spin makes a run ten times slower when other jobs share its cores.
    "GOMP_SPINCOUNT": "3000",
    # glibc would unmap each freed tensor, and fault its pages in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    # That threshold is its limit, which logits pass. They come from spare heap, or else huge pages.
    "MALLOC_TOP_PAD_": str(2**29),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
LAST_WORDS_SECONDS = 2  # A daemon that a worker left behind may hold its output open for ever.


@dataclass(frozen=True)
class Command:
    name: str
    python: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)  # Yield to the node's own variables.
    neighbours: int = 1  # The ranks that share this launcher's cores, itself included.


class Process:
    def __init__(self, command: Command, connection: Connection, log: Path) -> None:
        """Start a worker that serves `connection`, which is closed on this side."""
        variables = DEFAULTS | dict(command.defaults)
        if command.neighbours > 1:
            cores = len(psutil.Process().cpu_affinity())
            variables["OMP_NUM_THREADS"] = str(max(1, cores // command.neighbours))
        variables |= {
            key: value for key, value in os.environ.items() if not WITHHELD.fullmatch(key)
        }
        self._log = log
        python, descriptor = command.python or sys.executable, connection.fileno()
        with suppress(OSError):
            log.touch()
        with connection:
            self._popen = subprocess.Popen(
                [python, "-Pm", "certify.running.serve", str(descriptor)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=variables | dict(command.environment),
                pass_fds=[descriptor],
                start_new_session=True,
            )
        self._copier = threading.Thread(target=_copy, args=(self._popen.stdout, log), daemon=True)
        self._copier.start()

    def exit_code(self, patience: float = 0) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._popen.wait(patience)
        return None

    def log_stack(self) -> str:
        """Have the worker log where it stands, and return that."""
        start = self._log.stat().st_size
        self._popen.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        return self._log.read_bytes()[start:].decode(errors="replace")

    def kill(self) -> None:
        """Kill the worker and everything that it started. It holds nothing worth saving."""
        family = []
        with suppress(psutil.Error):
            family = psutil.Process(self._popen.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        self._popen.wait()
        assert self._popen.stdin
        self._popen.stdin.close()
        self._copier.join(LAST_WORDS_SECONDS)


def _copy(output: IO[bytes], log: Path) -> None:
    """A full disk cuts the log short. Were the worker to write it, its next print would raise."""
    with output:
        while text := output.read(2**16):
            with suppress(OSError), log.open("ab") as file:
                file.write(text)
