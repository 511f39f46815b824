"""Find, load and make signing keys. No message here ever holds a key's text."""

import base64
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from certify.core.errors import UsageError
from certify.signing.files import write_whole

PrivateKey = ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey
PublicKey = ed25519.Ed25519PublicKey | ec.EllipticCurvePublicKey

KEY_VARIABLE = "CERTIFY_SIGNING_KEY"
MAX_KEY_FILE_BYTES = 2**20
MAKE_ONE = "Make one with `certify keygen PATH`."


def signing_key(path: Path | None) -> PrivateKey:
    """The key at `path`, else the one in CERTIFY_SIGNING_KEY, else this user's own."""
    if (key := given_key(path)) is not None:
        return key
    own = own_key_path()
    if not os.path.lexists(own):
        try:
            own.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):  # Another run was first, and its key serves both.
                _write_new_key(own)
        except OSError as error:
            raise UsageError(
                f"cannot make a signing key in {own.parent}: {error.strerror}. "
                f"Pass --key, or set {KEY_VARIABLE} or XDG_CONFIG_HOME."
            ) from None
    return load_key(own)


def given_key(path: Path | None) -> PrivateKey | None:
    """The key at `path`, else the one in CERTIFY_SIGNING_KEY, if there is either."""
    if path is not None:
        return load_key(path)
    value = os.environ.get(KEY_VARIABLE)
    if value is None:
        return None
    if not value.strip():
        raise UsageError(f"{KEY_VARIABLE} is set but empty. Give it a private key, or unset it.")
    if os.path.isfile(value):
        value = read_key_file(Path(value), f"the file that {KEY_VARIABLE} names")
    elif "-----" not in value and not _looks_public(value):
        raise UsageError(f"{KEY_VARIABLE} is neither a private key's text nor the path of a file.")
    return _parse_private(value, KEY_VARIABLE)


def own_key_path() -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (folder if folder.is_absolute() else Path.home() / ".config") / "certify" / "signing-key"


def public_path(path: Path) -> Path:
    return Path(f"{path}.pub")


def load_key(path: Path) -> PrivateKey:
    return _parse_private(read_key_file(path, f"the key file {path}"), str(path))


def create_key(path: Path) -> PrivateKey:
    """Write a new key to `path` and its public half beside it. Never overwrite either."""
    for target in path, public_path(path):
        if os.path.lexists(target):
            raise UsageError(f"{target} exists, and a key is never overwritten. Use another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return _write_new_key(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None


def read_key_file(path: Path, name: str) -> str:
    """The text of a key or trust file, however an editor saved it. It may be a pipe."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        if "-----" in str(path) or "\n" in str(path):
            raise UsageError(
                f"a key's text was given in place of a path. Use a file, or {KEY_VARIABLE}."
            ) from None
        raise UsageError(f"cannot read {name}: {error.strerror}.") from None
    if len(data) > MAX_KEY_FILE_BYTES:
        raise UsageError(f"{name} is larger than {MAX_KEY_FILE_BYTES:,} bytes.")
    return data.decode(json.detect_encoding(data), errors="replace")


def is_supported(key: object) -> bool:
    if isinstance(key, ec.EllipticCurvePublicKey):
        return isinstance(key.curve, ec.SECP256R1)
    return isinstance(key, ed25519.Ed25519PublicKey)


def fingerprint(key: PublicKey) -> str:
    """As `ssh-keygen -l` prints it, which is the only key id that cosign accepts."""
    blob = base64.b64decode(key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).split()[1])
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def sign(key: PrivateKey, message: bytes) -> bytes:
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return key.sign(message, ec.ECDSA(hashes.SHA256()))
    return key.sign(message)


def has_signed(key: PublicKey, message: bytes, signature: bytes) -> bool:
    try:
        if isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
        else:
            key.verify(signature, message)
    except InvalidSignature:
        return False
    return True


def _write_new_key(path: Path) -> PrivateKey:
    key = ed25519.Ed25519PrivateKey.generate()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    write_whole(path, private, mode=0o600)
    write_whole(public_path(path), public, replace=True)
    return key


def _looks_public(text: str) -> bool:
    return "PUBLIC KEY-----" in text or text.lstrip().startswith(("ssh-", "ecdsa-"))


def _parse_private(text: str, name: str) -> PrivateKey:
    if "PRIVATE KEY-----" not in text and _looks_public(text):
        raise UsageError(f"{name} is a public key. Signing needs the private one.")
    encrypted = UsageError(f"{name} is encrypted, and certify asks for no passphrase. {MAKE_ONE}")
    unsupported = UsageError(f"{name} is neither an Ed25519 nor an ECDSA P-256 key. {MAKE_ONE}")
    if "BEGIN ENCRYPTED" in text or "Proc-Type: 4,ENCRYPTED" in text:
        raise encrypted
    # Secret stores indent lines, and some spell a line break as \n.
    lines = [line.strip() for line in text.replace("\\n", "\n").splitlines()]
    data = "\n".join(filter(None, lines)).encode(errors="replace") + b"\n"
    try:
        if b"BEGIN OPENSSH PRIVATE KEY" in data:
            key: object = serialization.load_ssh_private_key(data, password=None)
        else:
            key = serialization.load_pem_private_key(data, password=None)
    except TypeError:
        raise encrypted from None
    except UnsupportedAlgorithm:
        raise unsupported from None
    except ValueError as error:
        if "password" in str(error):  # Older versions of cryptography, for an OpenSSH key.
            raise encrypted from None
        raise UsageError(f"{name} is not a PEM or OpenSSH private key. {MAKE_ONE}") from None
    if not (isinstance(key, PrivateKey) and is_supported(key.public_key())):
        raise unsupported
    return key
