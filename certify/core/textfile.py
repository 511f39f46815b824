"""Text files as editors, shells and spreadsheets save them."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from pathlib import Path

from certify.core.errors import UsageError

MIB = 2**20
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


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
    encoding = _encoding(data)
    try:
        text = _normalise(data.decode(encoding))
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would change the tokens.
        line = _normalise(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: byte 0x{data[error.start]:02X} is not valid {encoding}. "
            "Save the file as text with the UTF-8 encoding."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}: found a NUL byte. Save the file as UTF-8 text.")
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        raise UsageError(f"{path} is wrapped in a Markdown code fence. Remove both ``` lines.")
    return text


def stream_lines(file: BufferedReader, limit: int) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, and its number. Bytes that are not text become U+FFFD."""
    with TextIOWrapper(file, _encoding(file.peek()), errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise UsageError(
                    f"{file.name}, line {number} is over the limit of {limit // MIB} MiB. "
                    "Write one record a line."
                )
            if line := line.strip("\ufeff\x1a \t\n"):
                yield number, line


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero bytes of its ASCII characters.
    even, odd = data[:4096:2], data[1:4096:2]
    if 2 * odd.count(0) > len(odd):
        return "UTF-16-LE"
    if 2 * even.count(0) > len(even):
        return "UTF-16-BE"
    return "UTF-8"


def _normalise(text: str) -> str:
    text = re.sub(r"\r\r\n|\r\n?", "\n", text)
    # Files joined with `cat` keep a mark at the start of each part.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
