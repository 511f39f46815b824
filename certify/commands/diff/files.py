"""Read dumps, and tell their formats apart by content."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from certify.commands.diff.folders import find_dumps
from certify.core.errors import UsageError
from certify.core.textfile import opened
from certify.dumps.batch import Batch, Unread, named_step
from certify.dumps.compressed import unpacked
from certify.dumps.slices import Slice, joined
from certify.dumps.stored import read_stored
from certify.dumps.table import PARQUET, Columns, read_table
from certify.frameworks import reader
from certify.report import EVIDENCE_FILE, REPORT_FILE

REFUSED = {
    b"\x80": "is a bare pickle, which is never loaded. Save it with torch.save",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it, or pass <(zstdcat FILE)",
}


def read_dumps(paths: Sequence[Path], columns: Columns | None = None) -> Iterator[Batch | Unread]:
    """A file that names no step, inside or in its name, is numbered by its place, from 0."""
    files: dict[str, Path] = {}
    others: dict[str, Path] = {}
    for path in paths:
        if path.name == REPORT_FILE:
            raise UsageError(f"{path} holds no logprobs. Name its folder, or {EVIDENCE_FILE}.")
        if columns and os.path.isdir(path):
            raise UsageError(f"{path} is a folder, and --columns reads files. Name them.")
        dumps, unread = find_dumps(path) if os.path.isdir(path) else ([path], [])
        files |= {os.path.realpath(file): file for file in dumps}
        others |= {os.path.realpath(file): file for file in unread}
    yield from (Unread(str(path)) for real, path in others.items() if real not in files)
    yield from joined(_read_each(files.values(), columns))


def _read_each(files: Iterable[Path], columns: Columns | None) -> Iterator[Batch | Slice]:
    for place, path in enumerate(files):
        named = named_step(path)
        empty = True
        for batch in _read(path, place if named is None else named, columns):
            empty = False
            yield batch
        if empty:
            raise UsageError(f"{path} holds no samples. Leave it out.")


def _read(path: Path, step: int, columns: Columns | None) -> Iterator[Batch | Slice]:
    with opened(path) as stored:
        file = unpacked(stored)
        start = file.peek()
        archive = start.startswith(b"PK")
        evidence = start[4:9] == b"\0\0\0\0{"  # The end of the header's length, and its first byte.
        parquet = start.startswith(PARQUET)
        if (archive or evidence or parquet) and file is not stored:
            raise UsageError(f"{path} is compressed, and is not JSON Lines. Unpack it.")
        if (archive or evidence) and columns:
            raise UsageError(f"{path} is neither JSON Lines nor Parquet. Leave --columns out.")
        if parquet and not columns:
            raise UsageError(f"{path} is a table. Add --columns generation=NAME,training=NAME.")
        if evidence and not archive:
            yield from read_stored(file, str(path), step)
            return
        for magic, cause in REFUSED.items():
            if start.startswith(magic):
                raise UsageError(f"{path} {cause}.")
        if columns:
            yield from read_table(file, str(path), step, columns)
        else:
            yield from reader(start).read(file, path, step)
