"""Read dumps, and tell their formats apart by content."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from certify.commands.diff.folders import find_dumps
from certify.core.errors import UsageError
from certify.core.textfile import opened
from certify.dumps.batch import Batch, Unread, named_step
from certify.dumps.compressed import unpacked
from certify.dumps.stored import read_stored
from certify.frameworks import reader
from certify.report import EVIDENCE_FILE, REPORT_FILE

REFUSED = {
    b"\x80": "is a bare pickle, which is never loaded. Save it with torch.save",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it, or pass <(zstdcat FILE)",
}


def read_dumps(paths: Sequence[Path]) -> Iterator[Batch | Unread]:
    """A file that names no step, inside or in its name, is numbered by its place, from 0."""
    files: dict[str, Path] = {}
    others: dict[str, Path] = {}
    for path in paths:
        if path.name == REPORT_FILE:
            raise UsageError(f"{path} holds no logprobs. Name its folder, or {EVIDENCE_FILE}.")
        dumps, unread = find_dumps(path) if os.path.isdir(path) else ([path], [])
        files |= {os.path.realpath(file): file for file in dumps}
        others |= {os.path.realpath(file): file for file in unread}
    yield from (Unread(str(path)) for real, path in others.items() if real not in files)
    for place, path in enumerate(files.values()):
        named = named_step(path)
        empty = True
        for batch in _read(path, place if named is None else named):
            empty = False
            yield batch
        if empty:
            raise UsageError(f"{path} holds no samples. Leave it out.")


def _read(path: Path, step: int) -> Iterator[Batch]:
    with opened(path) as stored:
        file = unpacked(stored)
        start = file.peek()
        archive = start.startswith(b"PK")
        evidence = start[4:9] == b"\0\0\0\0{"  # The end of the header's length, and its first byte.
        if (archive or evidence) and file is not stored:
            raise UsageError(f"{path} is compressed, and is not JSON Lines. Unpack it.")
        if evidence and not archive:
            yield from read_stored(file, str(path), step)
        else:
            for magic, cause in REFUSED.items():
                if start.startswith(magic):
                    raise UsageError(f"{path} {cause}.")
            yield from reader(start).read(file, path, step)
