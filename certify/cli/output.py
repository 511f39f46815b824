"""Standard output and error that never stop a command, whatever becomes of their reader."""

import errno
import os
import signal
import sys
from typing import Any, TextIO

import typer

# A closed pipe, terminal, socket or descriptor.
READER_GONE = {errno.EPIPE, errno.EIO, errno.ECONNRESET, errno.EBADF}


class Saved(typer.Exit):
    """The end of a command whose result is in a folder, so that its code needs no reader."""


class Output:
    """A stream that notes its first error, and drops everything from then on."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.error: OSError | None = None
        self.headline: str | None = None  # Unless it is announced, the first line.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if self.headline is None and text:
            self.headline = text[:200].partition("\n")[0].strip()
        if self._stream is None:
            self.error = OSError(errno.EBADF, os.strerror(errno.EBADF))
        elif not self.error:
            try:
                self._stream.write(text)
            except OSError as error:
                self.error = error
        return len(text)

    def flush(self) -> None:
        if self._stream and not self.error:
            try:
                self._stream.flush()
            except OSError as error:
                self.error = error

    @property
    def reader_gone(self) -> bool:
        # A disk can give EIO too.
        return (
            self.error is not None
            and self.error.errno in READER_GONE
            and not (self._stream and os.path.isfile(f"/dev/fd/{self._stream.fileno()}"))
        )


def announce(headline: str) -> None:
    """Say in a few words what is about to be printed, in case it cannot be."""
    if isinstance(sys.stdout, Output):
        sys.stdout.headline = headline


def still_read() -> bool:
    return not (isinstance(sys.stdout, Output) and sys.stdout.error)


def outlive_the_terminal() -> None:
    """Go on as under nohup. Away from a terminal, SIGHUP is somebody's request to stop."""
    # torchrun follows its SIGHUP with SIGKILL, so there an orderly end saves more.
    if any(map(os.isatty, range(3))) and "TORCHELASTIC_RUN_ID" not in os.environ:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # A closed standard descriptor would go to the next file or worker's connection.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(descriptor)
