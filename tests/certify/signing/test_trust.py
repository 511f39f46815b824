import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from certify.core.errors import UsageError
from certify.signing.keys import fingerprint
from certify.signing.trust import trusted_keys
from tests.certify.samples import private_text, public_pem, public_ssh

KEYS = [ec.generate_private_key(ec.SECP256R1())]
KEYS += [ed25519.Ed25519PrivateKey.generate() for _ in range(3)]


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "ascii"), ("\r\n  ", "utf-8-sig"), ("\r", "utf-16")]
)
def test_a_trust_file_mixes_forms_comments_and_retired_keys(tmp_path, newline, encoding):
    a, b, c, d = KEYS
    text = (
        f"# {public_ssh(c)}\n\n{public_pem(a)}{public_ssh(b)} me@laptop\n"
        f"retired {public_ssh(c)}\nRetired  # lost\n{public_pem(d)}"
    )
    path = tmp_path / "trust"
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert [(each.key_id, each.retired) for each in trusted_keys(path)] == [
        (fingerprint(key.public_key()), key in (c, d)) for key in (c, d, a, b)
    ]


BAD_FILES = {
    "no-key": ("# nobody\n", "lists no key"),
    "typo": (f"# CI\nretird {public_ssh(KEYS[1])}", "line 2: expected a PEM or OpenSSH"),
    "mark-after": (f"{public_pem(KEYS[1])}retired\n", "line 4: expected"),
    "truncated": (public_pem(KEYS[1])[:60], "line 1: expected"),
    "private": (private_text(KEYS[1]), "line 1: this is a private key"),
    "p384": (public_pem(ec.generate_private_key(ec.SECP384R1())), "neither an Ed25519"),
    "huge": ("#" * (2**20 + 1), "is larger than"),
}


@pytest.mark.parametrize(("text", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_trust_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "trust").write_text(text)
    with pytest.raises(UsageError, match=message):
        trusted_keys(tmp_path / "trust")
