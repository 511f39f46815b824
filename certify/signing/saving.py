"""Write, sign and publish a finished run. If that fails, keep what there is room for."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from certify.core.errors import Inconclusive, UsageError
from certify.report import EVIDENCE_FILE, REPORT_FILE, SIGNATURE_FILE
from certify.report.evidence import Evidence
from certify.report.folder import publish
from certify.report.schema import Report
from certify.signing.bundle import sign_folder
from certify.signing.files import write_whole
from certify.signing.keys import PrivateKey


class Unsaved(Inconclusive):
    """There is a verdict, but not in the folder that was asked for. `folder` has what was kept."""

    def __init__(self, message: str, report: Report, folder: Path | None) -> None:
        super().__init__(message)
        self.report, self.folder = report, folder


def save(report: Report, evidence: Evidence, key: PrivateKey, staging: Path, target: Path) -> Path:
    """Return the published folder, or raise `Unsaved`."""
    try:
        _write(staging, report, evidence, key)
        return publish(staging, target)
    except (OSError, UsageError) as error:
        cause = str(getattr(error, "strerror", None) or error).removesuffix(".")
    folder = _rescue(staging, report, evidence, key)
    raise Unsaved(
        f"The verdict is {report.verdict}, but {target} could not be written: {cause}. "
        + _kept(folder),
        report,
        folder,
    )


def _write(folder: Path, report: Report, evidence: Evidence, key: PrivateKey) -> None:
    """The report comes first: it is the smallest, and says the most."""
    text = report.model_dump_json(indent=2) + "\n"
    write_whole(folder / REPORT_FILE, text.encode(), mode=0o666, replace=True)
    write_whole(folder / EVIDENCE_FILE, evidence.to_bytes(), mode=0o666, replace=True)
    sign_folder(folder, key)


def _rescue(staging: Path, report: Report, evidence: Evidence, key: PrivateKey) -> Path | None:
    """The temporary folder is often on another disk."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="certify-unsaved-"))
    except OSError:
        return None
    with suppress(OSError):  # On the same disk, these would take the room twice.
        for name in REPORT_FILE, EVIDENCE_FILE, SIGNATURE_FILE:
            (staging / name).unlink(missing_ok=True)
    with suppress(OSError, UsageError):
        _write(folder, report, evidence, key)
    if not (folder / REPORT_FILE).exists():
        shutil.rmtree(folder, ignore_errors=True)
        return None
    with suppress(OSError):
        for rest in list(staging.iterdir()):  # The logs, and what `explain` saved.
            shutil.move(rest, folder)
    return folder


def _kept(folder: Path | None) -> str:
    if folder is None:
        return "Nor could a temporary folder. Make room, and run it again."
    if (folder / SIGNATURE_FILE).exists():
        return f"The signed folder is {folder} instead: move it somewhere lasting."
    if (folder / EVIDENCE_FILE).exists():
        return f"The report and its evidence are in {folder}, unsigned."
    return f"The report is in {folder}, without its evidence or a signature."
