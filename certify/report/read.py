"""Read a run's folder, which anyone may have written: each file once, bounded and strictly."""

import json
import math
import os
import stat
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from certify.core.errors import UsageError
from certify.report import EVIDENCE_FILE, REPORT_FILE, SIGNATURE_FILE
from certify.report.evidence import Evidence
from certify.report.schema import Report

MAX_BYTES = {REPORT_FILE: 2**26, EVIDENCE_FILE: 2**31, SIGNATURE_FILE: 2**20}
MAX_SCENARIOS = 10_000  # Each costs a pass over the evidence.

Model = TypeVar("Model", bound=BaseModel)


class InvalidReport(UsageError):
    """A run's folder is not what it claims to be. For `verify` that is a failure (exit 1)."""


def require_folder(folder: Path) -> None:
    if not os.path.isdir(folder):
        raise UsageError(f"{folder} is not a folder. Name the folder that holds {REPORT_FILE}.")


def read_file(folder: Path, name: str) -> bytes:
    """One of the folder's three files. Links, pipes and devices are refused."""
    path, limit = folder / name, MAX_BYTES[name]

    def opener(file: str, flags: int) -> int:
        return os.open(file, flags | os.O_NOFOLLOW | os.O_NONBLOCK)

    try:
        with open(path, "rb", opener=opener) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise InvalidReport(f"{path} is not a regular file")
            if status.st_size > limit:
                raise InvalidReport(f"{path} is larger than {limit:,} bytes")
            return file.read(status.st_size)
    except OSError as error:
        cause = "it is a link" if os.path.islink(path) else error.strerror
        raise InvalidReport(f"cannot read {path}: {cause}") from None


def parse_json(data: bytes, name: str) -> Any:
    """JSON that every parser reads alike: UTF-8, no repeated key, and finite numbers."""
    try:
        return json.loads(
            data.decode(), object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite
        )
    except ValueError as error:
        raise InvalidReport(f"{name} is not strict JSON: {error}") from None
    except RecursionError:
        raise InvalidReport(f"{name} is nested too deeply") from None


def parse_model(model: type[Model], data: bytes, name: str) -> Model:
    try:
        return model.model_validate(parse_json(data, name), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:8])) or "the top level"
        raise InvalidReport(f"{name} is malformed at {where:.200}: {first['msg']}") from None


def parse_report(data: bytes) -> Report:
    report = parse_model(Report, data, REPORT_FILE)
    if len(report.scenarios) > MAX_SCENARIOS:
        raise InvalidReport(f"{REPORT_FILE} has more than {MAX_SCENARIOS:,} scenarios")
    return report


def parse_evidence(data: bytes) -> Evidence:
    try:
        evidence = Evidence.from_bytes(data)
    except ValueError as error:
        raise InvalidReport(f"{EVIDENCE_FILE} is malformed: {error!s:.500}") from None
    # safetensors lets its header name an array twice.
    parse_json(data[8 : 8 + int.from_bytes(data[:8], "little")], f"the header of {EVIDENCE_FILE}")
    return evidence


def read_evidence(folder: Path, report: Report) -> Evidence:
    """The evidence beside `report`, if it is that report's. This checks no signature."""
    evidence = parse_evidence(read_file(folder, EVIDENCE_FILE))
    listed = (evidence.scenario >= 0) & (evidence.scenario < len(report.scenarios))
    if evidence.bits_digest() != report.bits_digest or not listed.all():
        raise InvalidReport(f"{folder / EVIDENCE_FILE} is not the evidence of this {REPORT_FILE}")
    return evidence


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {repeated!r:.80} is repeated")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.80} is not a finite number")
    return value
