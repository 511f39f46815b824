"""Read gzip, bzip2 and xz as a stream."""

from importlib import import_module
from io import BufferedReader, RawIOBase
from typing import Any

from certify.core.errors import UsageError

MODULES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}


def unpacked(file: BufferedReader) -> BufferedReader:
    """The file's content. That is the file itself, unless it is compressed."""
    for magic, module in MODULES.items():
        if file.peek().startswith(magic):
            return BufferedReader(_Unpacked(import_module(module).open(file), file.name))
    return file


class _Unpacked(RawIOBase):
    def __init__(self, stream: Any, name: str) -> None:
        self.stream, self.name = stream, name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self.stream.readinto(buffer))
        except Exception as error:  # The three modules' errors share no other base class.
            raise UsageError(f"{self.name} cannot be unpacked: {error}. Copy it again.") from None
