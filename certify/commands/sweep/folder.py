"""A sweep's folder: one for each cell, the tables, and the cells that later ones replaced."""

import json
import os
from pathlib import Path

from certify.commands.sweep.stamp import Stamp
from certify.core.errors import UsageError
from certify.core.jsontext import json_digest, read_object
from certify.report.folder import publish
from certify.report.read import InvalidReport
from certify.report.schema import Report
from certify.signing.authenticate import SignedRun, authenticate
from certify.signing.files import write_whole
from certify.signing.trust import TrustedKey

TABLE, STAMP, SUPERSEDED = "sweep", "cell.json", "superseded"
# Untracked files would make the tree dirty for every cell but the first. It marks the folder too.
IGNORED = f"# Written by certify sweep.\n/.gitignore\n/{TABLE}.*\n{STAMP}\n".encode()


class Stale(Exception):
    """Why an earlier cell cannot stand for this one."""


def open_folder(folder: Path) -> None:
    """Make it, unless it is an earlier sweep's."""
    marker = folder / ".gitignore"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            write_whole(marker, IGNORED, mode=0o666)
        ours = marker.is_file() and marker.read_bytes().startswith(IGNORED.splitlines()[0])
    except OSError as error:
        raise UsageError(
            f"Cannot write {folder}: {error.strerror}. Choose another --out."
        ) from None
    if not ours:
        raise UsageError(f"{folder} is neither empty nor an earlier sweep's. Choose another --out.")


def write_stamp(cell: Path, stamp: Stamp, report: Report) -> None:
    write_whole(cell / STAMP, json.dumps(_bound(stamp, report), indent=2).encode(), mode=0o666)


def earlier_run(cell: Path, stamp: Stamp, signer: TrustedKey) -> SignedRun:
    """Raise `Stale` unless the folder holds a verdict that a run would reach again."""
    try:
        run = authenticate(cell, [signer])
    except InvalidReport:
        raise Stale("it does not verify with this key") from None
    if run.report.verdict == "INCONCLUSIVE":
        raise Stale("it reached no verdict")
    if run.report.kind != "run":
        raise Stale("a server's code cannot be seen from outside")
    try:
        recorded = read_object(cell / STAMP)
    except UsageError:
        raise Stale(f"it has no readable {STAMP}") from None
    if changed := [k for k, v in _bound(stamp, run.report).items() if recorded.get(k) != v]:
        raise Stale(f"its {' and '.join(changed)} changed")
    return run


def set_aside(cell: Path) -> None:
    """A signed result is never deleted."""
    if os.path.lexists(cell):
        (cell.parent / SUPERSEDED).mkdir(exist_ok=True)
        publish(cell, cell.parent / SUPERSEDED / cell.name)


def _bound(stamp: Stamp, report: Report) -> Stamp:
    """A stamp vouches for one report."""
    return stamp | {"report": json_digest(report.model_dump(mode="json", exclude_unset=True))}
