"""Text files as editors, shells and spreadsheets save them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from json import detect_encoding
from pathlib import Path

from certify.core.errors import UsageError

MIB = 2**20


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """A file or a pipe. Failing to open or read it is a `UsageError`."""
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        hint = "Check the path." if path.is_absolute() else f"Paths start from {Path.cwd()}."
        raise UsageError(f"{path} does not exist. {hint}") from None
    except IsADirectoryError:
        raise UsageError(f"{path} is a folder. Name a file.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a file or a pipe, of at most `limit` bytes."""
    with opened(path) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise UsageError(f"{path} is over the limit of {limit // MIB} MiB. Use a smaller file.")
    return data


def read_text(path: Path, limit: int) -> str:
    """The text of a Unicode file, without byte order marks and with \\n ending its lines."""
    data = read_bytes(path, limit)
    encoding = detect_encoding(data)  # Only ever UTF: a guessed code page would change the tokens.
    try:
        text = _normalise(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _normalise(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not valid "
            f"{error.encoding.upper()}. Save the file as text with the UTF-8 encoding."
        ) from None
    # U+0A00 is no character. It is UTF-16's line feed, read in the wrong byte order.
    if nul := re.search("[\0\u0a00]", text):
        line = text.count("\n", 0, nul.start()) + 1
        raise UsageError(f"{path}, line {line}: found a NUL byte. Save the file as UTF-8 text.")
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        raise UsageError(f"{path} is wrapped in a Markdown code fence. Remove both ``` lines.")
    return text


def stream_lines(file: BufferedReader, limit: int) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, and its number. Bytes that are not text become U+FFFD."""
    with TextIOWrapper(file, detect_encoding(file.peek()), errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise UsageError(
                    f"{file.name}, line {number} is over the limit of {limit // MIB} MiB. "
                    "Write one record a line."
                )
            if line := line.strip("\ufeff\x1a \t\n"):
                yield number, line


def _normalise(text: str) -> str:
    text = re.sub(r"\r\r\n|\r\n?", "\n", text)
    # Files joined with `cat` keep a mark at the start of each part.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
