"""A run's folder appears whole or not at all, and never replaces another."""

import itertools
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from certify.core.errors import Inconclusive, UsageError
from certify.report import LOGS_FOLDER


def default_folder(model: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", Path(model).name)
    stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    return next(path for path in _names(Path("reports", f"{stamp}-{name}")) if not path.exists())


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A hidden sibling of `target` to work in. Unless it is published, it is removed."""
    staging = target.absolute().parent / f".certify-{secrets.token_hex(4)}.partial"
    try:
        if _taken(target):
            raise UsageError(f"{target} exists, and a run never overwrites. Choose another --out.")
        (staging / LOGS_FOLDER).mkdir(parents=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write {target}: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish(staging: Path, target: Path) -> Path:
    """Move the folder into place. If something took its name meanwhile, take the next one."""
    for file in staging.iterdir():
        if file.is_file():
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
    names = _names(target)
    while True:
        path = next(names)
        try:
            return staging.rename(path)
        except OSError:
            if not os.path.lexists(path):
                raise


def _taken(path: Path) -> bool:
    """An empty folder is free, unless it is the working directory."""
    if path.is_symlink() or not path.is_dir():
        return os.path.lexists(path)
    return any(path.iterdir()) or path.samefile(".")


def _names(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-{number}")


@contextmanager
def temporary_logs(prefix: str) -> Iterator[Path]:
    """For a command with no folder. The logs are kept only if a worker fails."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    (folder / LOGS_FOLDER).mkdir()
    with ExitStack() as removal:
        removal.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            yield folder / LOGS_FOLDER
        except Inconclusive as error:
            removal.pop_all()
            raise Inconclusive(f"{error} in {folder}") from None
