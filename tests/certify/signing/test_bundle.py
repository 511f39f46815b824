"""Other implementations accept our signatures."""

import base64
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

from certify.report import EVIDENCE_FILE, REPORT_FILE, SIGNATURE_FILE
from certify.signing.keys import fingerprint
from tests.certify.samples import COMMIT, public_pem, sample_config, write_run

MANUAL = Path(__file__).parents[3] / "docs" / "signing.md"
each_kind_of_key = pytest.mark.parametrize(
    "key",
    [ed25519.Ed25519PrivateKey.generate(), ec.generate_private_key(ec.SECP256R1())],
    ids=["ed25519", "p256"],
)


def envelope_of(folder):
    return json.loads((folder / SIGNATURE_FILE).read_text())["dsseEnvelope"]


@each_kind_of_key
def test_securesystemslib_verifies_the_envelope(tmp_path, key):
    envelope = Envelope.from_dict(envelope_of(write_run(tmp_path / "run", key=key)))
    public = SSlibKey.from_crypto(key.public_key(), keyid=fingerprint(key.public_key()))
    assert list(envelope.verify([public], threshold=1)) == [public.keyid]
    envelope.payload += b" "
    with pytest.raises(VerificationError):
        envelope.verify([public], threshold=1)


@pytest.mark.skipif(not shutil.which("cosign"), reason="needs cosign")
@each_kind_of_key
def test_the_documented_cosign_command_verifies_the_bundle(tmp_path, key):
    folder = write_run(tmp_path / "run", key=key)
    (folder / "key.pub").write_text(public_pem(key))
    command = re.search(r"^cosign verify[^`]*", MANUAL.read_text(), re.MULTILINE)[0]
    # An empty local mirror keeps any version of cosign off the network.
    offline = os.environ | {"HOME": str(tmp_path), "TUF_MIRROR": tmp_path.as_uri()}

    def cosign():
        words = shlex.split(command.replace("\\\n", ""))
        return subprocess.run(words, cwd=folder, env=offline, capture_output=True, text=True)

    accepted = cosign()
    assert accepted.returncode == 0, accepted.stderr
    (folder / REPORT_FILE).write_text("{}")
    assert cosign().returncode != 0


@pytest.mark.parametrize(
    ("ulps", "tolerance", "result"),
    [(0, None, "PASSED"), (1, None, "FAILED"), (1, {"max_abs_diff": 1.0}, "WARNED")],
)
def test_the_statement_binds_both_files_the_commit_and_the_result(
    tmp_path, ulps, tolerance, result
):
    folder = write_run(tmp_path / "run", ulps=ulps, config=sample_config(tolerance=tolerance))
    statement = json.loads(base64.b64decode(envelope_of(folder)["payload"]))
    assert [subject["digest"] for subject in statement["subject"]] == [
        {"sha256": hashlib.sha256((folder / REPORT_FILE).read_bytes()).hexdigest()},
        {"sha256": hashlib.sha256((folder / EVIDENCE_FILE).read_bytes()).hexdigest()},
        {"gitCommit": COMMIT},
    ]
    assert statement["predicate"]["result"] == result
    assert statement["predicate"]["failedTests"] == (["alone"] if ulps else [])
