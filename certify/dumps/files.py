"""Find dumps, and tell their formats apart by content."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from certify.dumps.batch import Batch
from certify.dumps.nemo import read_nemo
from certify.dumps.slime import read_slime
from certify.dumps.stored import read_stored
from certify.errors import UsageError
from certify.inputs.textfile import opened
from certify.report import EVIDENCE_FILE, REPORT_FILE

IN_A_FOLDER = (EVIDENCE_FILE, "train_data_step*.jsonl", "*.pt")
REFUSED = {
    b"\x80": "is a bare pickle, which is never loaded. Save it with torch.save",
    b"\x1f\x8b": "is compressed. Unpack it, or pass <(zcat FILE)",
}


def read_dumps(paths: Sequence[Path]) -> Iterator[Batch]:
    """A file that names no step, inside or in its name, is numbered by its place, from 0."""
    files = {os.path.realpath(file): file for path in paths for file in _files(path)}
    for place, path in enumerate(files.values()):
        named = _named_step(path)
        empty = True
        for batch in _read(path, place if named is None else named):
            empty = False
            yield batch
        if empty:
            raise UsageError(f"{path} holds no samples. Leave it out.")


def _files(path: Path) -> list[Path]:
    if path.name == REPORT_FILE:
        raise UsageError(f"{path} holds no logprobs. Name its folder, or {EVIDENCE_FILE}.")
    if not os.path.isdir(path):
        return [path]
    for pattern in IN_A_FOLDER:
        if found := list(path.glob(pattern)):
            return sorted(found, key=lambda file: (_named_step(file) or 0, file))
    deeper = sorted(file.parent for pattern in IN_A_FOLDER for file in path.glob(f"*/{pattern}"))
    fix = f"Name one run's folder, such as {deeper[-1]}." if deeper else "Name the files."
    raise UsageError(f"The folder {path} holds none of: {', '.join(IN_A_FOLDER)}. {fix}")


def _named_step(path: Path) -> int | None:
    found = re.search(r"step[_-]?([0-9]{1,18})", path.name, re.IGNORECASE)
    return int(found[1]) if found else None


def _read(path: Path, step: int) -> Iterator[Batch]:
    with opened(path) as file:
        start = file.peek()
        if start.startswith(b"PK"):
            yield from read_slime(path, step)
        elif start[4:9] == b"\0\0\0\0{":  # The end of the header's length, and its first byte.
            yield from read_stored(file, str(path), step)
        else:
            for magic, cause in REFUSED.items():
                if start.startswith(magic):
                    raise UsageError(f"{path} {cause}.")
            yield from read_nemo(file, str(path), step)
