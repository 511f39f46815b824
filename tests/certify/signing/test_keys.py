import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, PrivateFormat

from certify.core.errors import UsageError
from certify.signing import keys
from certify.signing.keys import KEY_VARIABLE, create_key, fingerprint, own_key_path, signing_key
from tests.certify.samples import private_text, public_pem, public_ssh

ED25519 = ed25519.Ed25519PrivateKey.generate()
P256 = ec.generate_private_key(ec.SECP256R1())
LOCK = BestAvailableEncryption(b"passphrase")
needs_ssh = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")


def test_the_option_wins_over_the_variable_and_that_over_the_users_key(tmp_path, monkeypatch):
    own, named = signing_key(None), create_key(tmp_path / "key")
    assert public_pem(signing_key(None)) == public_pem(own)
    monkeypatch.setenv(KEY_VARIABLE, private_text(P256))
    assert public_pem(signing_key(None)) == public_pem(P256)
    assert public_pem(signing_key(tmp_path / "key")) == public_pem(named)
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "key"))
    assert public_pem(signing_key(None)) == public_pem(named)


def test_racing_first_runs_share_one_private_key(monkeypatch):
    barrier, write = Barrier(4), keys._write_new_key

    def write_together(path):
        barrier.wait(timeout=60)
        return write(path)

    monkeypatch.setattr(keys, "_write_new_key", write_together)
    with ThreadPoolExecutor(4) as pool:
        found = set(map(public_pem, pool.map(signing_key, [None] * 4)))
    own = own_key_path()
    assert found == {keys.public_path(own).read_text()}
    assert own.stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in own.parent.iterdir()) == [own.name, f"{own.name}.pub"]


@pytest.mark.parametrize("setting", ["", "relative"])
def test_the_config_folder_defaults_to_the_home_folder(tmp_path, monkeypatch, setting):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", setting)
    assert own_key_path().parent == tmp_path / ".config" / "certify"


def test_an_unusable_config_folder_names_the_alternatives(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "file"))
    with pytest.raises(UsageError, match="Pass --key"):
        signing_key(None)


@pytest.mark.parametrize("key", [ED25519, P256], ids=["ed25519", "p256"])
@pytest.mark.parametrize("form", [PrivateFormat.PKCS8, PrivateFormat.OpenSSH], ids=str)
@pytest.mark.parametrize(
    ("newline", "encoding"),
    [("\n", "ascii"), ("\r\n", "utf-8-sig"), ("\n  ", "utf-16"), ("\\n", "ascii")],
)
def test_keys_load_however_they_were_saved(tmp_path, key, form, newline, encoding):
    path = tmp_path / "key"
    path.write_bytes(private_text(key, form).strip().replace("\n", newline).encode(encoding))
    assert public_pem(signing_key(path)) == public_pem(key)


BAD_KEYS = {
    "empty": (" ", "set but empty"),
    "encrypted": (private_text(P256, encryption=LOCK), "is encrypted"),
    "encrypted-sec1": (private_text(P256, PrivateFormat.TraditionalOpenSSL, LOCK), "is encrypted"),
    "public-pem": (public_pem(ED25519), "is a public key"),
    "public-ssh": (public_ssh(ED25519), "is a public key"),
    "p384": (private_text(ec.generate_private_key(ec.SECP384R1())), "neither an Ed25519"),
    "ed448": (private_text(ed448.Ed448PrivateKey.generate()), "neither an Ed25519"),
    "truncated": (private_text(P256)[:100], "not a PEM or OpenSSH"),
    "no-armour": (private_text(ED25519).splitlines()[1], "neither a private key's text"),
}


@pytest.mark.parametrize(("text", "message"), BAD_KEYS.values(), ids=BAD_KEYS)
def test_a_bad_key_is_named_and_never_echoed(monkeypatch, text, message):
    monkeypatch.setenv(KEY_VARIABLE, text)
    with pytest.raises(UsageError, match=message) as caught:
        signing_key(None)
    assert not any(word in str(caught.value) for word in text.split() if len(word) > 20)
    assert not own_key_path().exists()


def test_a_key_given_in_place_of_its_path_is_not_echoed():
    text = private_text(ED25519)
    with pytest.raises(UsageError, match="in place of a path") as caught:
        signing_key(Path(text))
    assert "BEGIN" not in str(caught.value)


@needs_ssh
@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
def test_the_key_id_is_the_fingerprint_of_openssh(tmp_path, kind):
    path = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", path], check=True)
    listed = subprocess.check_output(["ssh-keygen", "-lf", path], text=True)
    assert fingerprint(signing_key(path).public_key()) == listed.split()[1]


@needs_ssh
def test_an_openssh_key_with_a_passphrase_is_named(tmp_path):
    path = tmp_path / "key"
    command = ["ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", "passphrase", "-f", path]
    subprocess.run(command, check=True)
    with pytest.raises(UsageError, match="is encrypted"):
        signing_key(path)
