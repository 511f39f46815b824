"""Find the dumps in a folder, and whatever else in it may be one."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from certify.core.errors import UsageError
from certify.core.textfile import MIB, opened
from certify.dumps.batch import named_step
from certify.dumps.compressed import unpacked
from certify.frameworks import dump_formats, reader
from certify.report import EVIDENCE_FILE, REPORT_FILE

IN_A_FOLDER = (EVIDENCE_FILE, *(it.pattern for it in dump_formats()))
MAY_BE_A_DUMP = re.compile(
    r"train_data|evidence.*\.safetensors"
    r"|\.(jsonl|ndjson|pth?|pkl|npz|parquet|arrow|zip|tar|tgz|gz|bz2|xz|zstd?|lz4|7z)\b",
    re.IGNORECASE,
)


def find_dumps(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, at any depth and in the order of their steps, and those to name."""
    if not _dumps([it for it in folder.glob("*") if not os.path.isdir(it)], folder):
        runs = {file.parent for pattern in IN_A_FOLDER for file in folder.glob(f"*/{pattern}*")}
        fix = f"Name one run's folder, such as {max(runs)}." if runs else "Name the files."
        raise UsageError(f"The folder {folder} holds none of: {', '.join(IN_A_FOLDER)}. {fix}")
    entries = list(_walk(folder, set(folder.resolve().parents)))
    dumps = _dumps(entries, folder)
    in_order = sorted(dumps, key=lambda path: (named_step(path) or 0, path))
    return in_order, [path for path in entries if path not in dumps and _may_be_a_dump(path)]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Everything but the folders that can be listed. Links are followed, once and never upwards."""
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        yield folder
        return
    for path in entries:
        yield from _walk(path, seen) if os.path.isdir(path) else [path]


def _dumps(entries: list[Path], folder: Path) -> set[Path]:
    """Those that are dumps, and those that should be: reading them says what is wrong."""
    found = {path for path in entries if _is_dump(path, folder)}
    for kind in dump_formats():
        found |= kind.by_name(entries, found, folder)
    return found


def _is_dump(path: Path, folder: Path) -> bool:
    if path.name == EVIDENCE_FILE:
        # A report kept among the dumps that it was made from would count them twice.
        return path.parent == folder or not os.path.exists(path.with_name(REPORT_FILE))
    return os.path.isfile(path) and _has_logprobs(path)


def _may_be_a_dump(path: Path) -> bool:
    """By its name, or by a key near its start. What cannot be looked into may be anything."""
    if MAY_BE_A_DUMP.search(path.name) or not os.path.isfile(path):
        return True
    try:
        with opened(path) as file:
            start = unpacked(file).read(MIB)
    except UsageError:
        return True
    return any(it.marker and it.marker in start for it in dump_formats())


def _has_logprobs(path: Path) -> bool:
    with suppress(Exception), opened(path) as file:  # Any file at all comes here.
        return reader(file.peek()).has_logprobs(file)
    return False
