"""Whose signatures count. A key is never taken from the folder that it is meant to vouch for."""

import base64
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from certify.core.errors import UsageError
from certify.signing.keys import (
    PublicKey,
    fingerprint,
    is_supported,
    load_key,
    own_key_path,
    read_key_file,
)

# A comment, or a key with its optional mark. Any other line is read as an OpenSSH key.
ENTRY = re.compile(
    r"#.*"
    r"|(?P<retired>retired\b\s*(?:#.*\s*)*)?"
    r"(?:-----BEGIN PUBLIC KEY-----(?P<pem>[^-]*)-----END PUBLIC KEY-----|(?P<line>\S.*|\Z))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TrustedKey:
    key: PublicKey
    retired: bool = False  # Good for reading old reports, but not for passing a gate.

    @property
    def key_id(self) -> str:
        return fingerprint(self.key)


def trusted_keys(trust_file: Path | None) -> list[TrustedKey]:
    """The keys in `trust_file`. Without one, this user's own key, if a run has made it."""
    if trust_file is None:
        own = own_key_path()
        return [TrustedKey(load_key(own).public_key())] if os.path.lexists(own) else []
    text = "\n".join(read_key_file(trust_file, f"the trust file {trust_file}").splitlines())
    keys = []
    for entry in ENTRY.finditer(text):
        if not entry[0] or entry[0].startswith("#"):
            continue
        try:
            keys.append(TrustedKey(_parse_public(entry), retired=bool(entry["retired"])))
        except ValueError as error:
            line = text.count("\n", 0, entry.start()) + 1
            raise UsageError(f"{trust_file}, line {line}: {error}") from None
    if not keys:
        raise UsageError(f"{trust_file} lists no key. Add the PATH.pub of `certify keygen PATH`.")
    # Retired ones first, so that a key listed both ways is found retired.
    return sorted(keys, key=lambda each: not each.retired)


def _parse_public(entry: re.Match[str]) -> PublicKey:
    if "PRIVATE KEY" in (entry["line"] or ""):
        raise ValueError("this is a private key. List its public half, PATH.pub, instead.")
    try:
        if entry["pem"] is None:
            key: object = serialization.load_ssh_public_key(entry["line"].encode())
        else:
            key = serialization.load_der_public_key(base64.b64decode(entry["pem"]))
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError("expected a PEM or OpenSSH public key, or a # comment.") from None
    if not (isinstance(key, PublicKey) and is_supported(key)):
        raise ValueError("this is neither an Ed25519 nor an ECDSA P-256 key.")
    return key
