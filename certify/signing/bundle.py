"""report.sigstore.json: a Sigstore bundle that holds one DSSE envelope with one signature."""

import base64
import json
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from certify.core.errors import UsageError
from certify.report import EVIDENCE_FILE, REPORT_FILE, SIGNATURE_FILE
from certify.report.read import parse_evidence, parse_report, read_file
from certify.report.schema import Report
from certify.signing.audit import audit
from certify.signing.consistency import require_consistent
from certify.signing.files import write_whole
from certify.signing.keys import PrivateKey, fingerprint, sign
from certify.signing.statement import describe, make_statement

SIGNED_FILES = (REPORT_FILE, EVIDENCE_FILE)
PAYLOAD_TYPE: Final = "application/vnd.in-toto+json"


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decode(text: object) -> bytes:
    if not isinstance(text, str) or _encode(data := base64.b64decode(text)) != text:
        raise ValueError("not canonical base64")
    return data


Base64 = Annotated[bytes, Field(min_length=1), BeforeValidator(_decode)]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=to_camel, defer_build=True)


class Signature(Part):
    keyid: str
    sig: Base64


class Envelope(Part):
    payload_type: Literal["application/vnd.in-toto+json"]
    payload: Base64
    signatures: Annotated[list[Signature], Field(min_length=1, max_length=1)]


class KeyHint(Part):
    hint: str


class Material(Part):
    public_key: KeyHint


class Bundle(Part):
    media_type: Literal["application/vnd.dev.sigstore.bundle.v0.3+json"]
    verification_material: Material
    dsse_envelope: Envelope


def signed_message(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding, which binds the payload to its type."""
    kind = PAYLOAD_TYPE.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def seal(payload: bytes, key: PrivateKey) -> bytes:
    """The bundle that holds `payload`, signed."""
    key_id = fingerprint(key.public_key())
    bundle = {
        "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
        "verificationMaterial": {"publicKey": {"hint": key_id}},
        "dsseEnvelope": {
            "payloadType": PAYLOAD_TYPE,
            "payload": _encode(payload),
            "signatures": [{"keyid": key_id, "sig": _encode(sign(key, signed_message(payload)))}],
        },
    }
    return json.dumps(bundle, indent=2).encode() + b"\n"


def sign_folder(folder: Path, key: PrivateKey, *, received: bool = False) -> Report:
    """Sign the folder's report and evidence, unless they disagree. Return the report.

    A folder that was `received`, and not just written, may have been edited on its way.
    """
    files = {name: read_file(folder, name) for name in SIGNED_FILES}
    report = parse_report(files[REPORT_FILE])
    audit(report, parse_evidence(files[EVIDENCE_FILE]))
    if received:
        require_consistent(report)
    statement = make_statement(report, [describe(name, data) for name, data in files.items()])
    bundle = seal(json.dumps(statement).encode(), key)
    try:
        write_whole(folder / SIGNATURE_FILE, bundle, replace=True)
    except OSError as error:
        raise UsageError(f"cannot write {folder / SIGNATURE_FILE}: {error.strerror}.") from None
    return report
