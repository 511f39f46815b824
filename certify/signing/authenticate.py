"""Establish that a trusted key signed a folder, and that its report is true to its evidence.

That says nothing of whether the run passed: `requirements` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from certify.report import EVIDENCE_FILE, REPORT_FILE, SIGNATURE_FILE, read
from certify.report.evidence import Evidence
from certify.report.read import InvalidReport, read_file
from certify.report.schema import Report
from certify.signing.audit import audit
from certify.signing.bundle import SIGNED_FILES, Bundle, signed_message
from certify.signing.keys import has_signed
from certify.signing.statement import describe, make_statement
from certify.signing.trust import TrustedKey


@dataclass(frozen=True)
class SignedRun:
    report: Report
    evidence: Evidence
    signer: TrustedKey


def authenticate(
    folder: Path, trusted: Sequence[TrustedKey], *, allow_retired: bool = False
) -> SignedRun:
    """Raise `InvalidReport` otherwise. Each file is read once, and parsed only if signed."""
    bundle = read.parse_model(Bundle, read_file(folder, SIGNATURE_FILE), SIGNATURE_FILE)
    signer = _signer(bundle, trusted)
    if signer.retired and not allow_retired:
        raise InvalidReport(f"the signing key {signer.key_id} is retired")

    statement = read.parse_json(bundle.dsse_envelope.payload, "the signed statement")
    if not (isinstance(statement, dict) and isinstance(statement.get("subject"), list)):
        raise InvalidReport("the signed statement has no subjects")
    # The names are ours: a subject's name is only ever compared, never opened.
    files = {name: read_file(folder, name) for name in SIGNED_FILES}
    subjects = [describe(name, data) for name, data in files.items()]
    for subject in subjects:
        if subject not in statement["subject"]:
            raise InvalidReport(f"{subject['name']} is not the file that was signed")

    report = read.parse_report(files[REPORT_FILE])
    expected = make_statement(report, subjects)
    for name in expected | statement:
        if name not in expected or statement.get(name) != expected[name]:
            raise InvalidReport(f"the signed statement's {name} does not fit this report")
    evidence = read.parse_evidence(files[EVIDENCE_FILE])
    audit(report, evidence)
    return SignedRun(report, evidence, signer)


def _signer(bundle: Bundle, trusted: Sequence[TrustedKey]) -> TrustedKey:
    (signature,) = bundle.dsse_envelope.signatures
    message = signed_message(bundle.dsse_envelope.payload)
    for candidate in trusted:
        if has_signed(candidate.key, message, signature.sig):
            if {signature.keyid, bundle.verification_material.public_key.hint} != {
                candidate.key_id
            }:
                raise InvalidReport("the signature's key id is not that of the key that made it")
            return candidate
    if any(signature.keyid == candidate.key_id for candidate in trusted):
        raise InvalidReport("the signature does not match the signed statement")
    raise InvalidReport(
        f"no trusted key made the signature, which claims to be by {signature.keyid:.60}. "
        "Name a file with the signer's public key in --trust"
    )
