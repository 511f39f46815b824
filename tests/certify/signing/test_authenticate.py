"""The mistakes that a verifier can make. Those of the gate are in cli/test_verify.py."""

import base64
import json
import os
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from certify.report import EVIDENCE_FILE, REPORT_FILE, SIGNATURE_FILE
from certify.report.read import MAX_BYTES, MAX_SCENARIOS, InvalidReport
from certify.report.schema import Report
from certify.signing.authenticate import authenticate
from certify.signing.bundle import SIGNED_FILES, seal, sign_folder
from certify.signing.keys import fingerprint, signing_key
from certify.signing.statement import describe, make_statement
from certify.signing.trust import TrustedKey, trusted_keys
from tests.certify.samples import edit_json, public_pem, sample_evidence, write_run

FILES = (*SIGNED_FILES, SIGNATURE_FILE)


@pytest.fixture
def run(tmp_path):
    """An authentic run, with one token that differs."""
    folder = write_run(tmp_path / "run", ulps=5)
    authenticate(folder, trusted_keys(None))
    return folder


def refused(folder, message):
    with pytest.raises(InvalidReport, match=message):
        authenticate(folder, trusted_keys(None))


def statement_of(folder):
    envelope = json.loads((folder / SIGNATURE_FILE).read_text())["dsseEnvelope"]
    return json.loads(base64.b64decode(envelope["payload"]))


def sign_statement(folder, text):
    (folder / SIGNATURE_FILE).write_bytes(seal(text.encode(), signing_key(None)))


def described(folder):
    return [describe(name, (folder / name).read_bytes()) for name in SIGNED_FILES]


def sign_blindly(folder):
    """Vouch for the files as they are, as a careless holder of the trusted key would."""
    statement = statement_of(folder)
    statement["subject"][:2] = described(folder)
    sign_statement(folder, json.dumps(statement))


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


class TestKeysThatTravelWithTheReport:
    def test_a_stranger_is_refused_whatever_key_or_id_comes_along(self, run):
        stranger = ec.generate_private_key(ec.SECP256R1())
        sign_folder(run, stranger)
        (run / "key.pub").write_text(public_pem(stranger))
        refused(run, "no trusted key")
        theirs, ours = (fingerprint(key.public_key()) for key in (stranger, signing_key(None)))
        bundle = run / SIGNATURE_FILE
        bundle.write_text(bundle.read_text().replace(theirs, ours))
        refused(run, "does not match")

    @pytest.mark.parametrize(
        ("field", "value", "message"),
        [
            ("dsseEnvelope.signatures", [], "at least 1"),
            ("dsseEnvelope.signatures", [{"keyid": "", "sig": "AAAA"}] * 2, "at most 1"),
            ("dsseEnvelope.signatures.0.sig", "", "at least 1"),
            ("dsseEnvelope.signatures.0.sig", "AAAA", "does not match"),
            ("dsseEnvelope.signatures.0.keyid", "SHA256:other", "key id"),
            ("verificationMaterial.publicKey.hint", "SHA256:other", "key id"),
            ("verificationMaterial.certificate", {}, "Extra inputs"),
        ],
    )
    def test_there_is_exactly_one_real_signature(self, run, field, value, message):
        edit_json(run / SIGNATURE_FILE, field, value)
        refused(run, message)

    @pytest.mark.parametrize("name", FILES)
    def test_no_file_may_be_missing(self, run, name):
        (run / name).unlink()
        refused(run, f"cannot read .*{name}")

    def test_a_retired_key_opens_a_report_only_on_request(self, run):
        retired = [TrustedKey(signing_key(None).public_key(), retired=True)]
        with pytest.raises(InvalidReport, match="is retired"):
            authenticate(run, retired)
        opened = authenticate(run, retired, allow_retired=True)
        assert opened.evidence.bits_digest() == sample_evidence(5).bits_digest()


class TestTheBytesThatWereSigned:
    @pytest.mark.parametrize("name", SIGNED_FILES)
    def test_one_more_space_is_another_file(self, run, name):
        (run / name).write_bytes((run / name).read_bytes() + b" ")
        refused(run, f"{name} is not the file that was signed")

    def test_the_payload_is_not_serialised_again(self, run):
        spaced = json.dumps(statement_of(run), indent=3)
        edit_json(
            run / SIGNATURE_FILE, "dsseEnvelope.payload", base64.b64encode(spaced.encode()).decode()
        )
        refused(run, "does not match")
        sign_statement(run, spaced)
        assert authenticate(run, trusted_keys(None)).report.verdict == "FAILED"

    def test_each_file_is_opened_once_and_no_other_is(self, run, monkeypatch):
        (run / "notes.txt").touch()
        opened, real = [], os.open
        monkeypatch.setattr(os, "open", lambda path, *a: opened.append(path) or real(path, *a))
        authenticate(run, trusted_keys(None))
        assert sorted(Path(path).name for path in opened) == sorted(FILES)


class TestTypes:
    @pytest.mark.parametrize("field", ["mediaType", "dsseEnvelope.payloadType"])
    def test_of_the_bundle_and_payload(self, run, field):
        edit_json(run / SIGNATURE_FILE, field, "application/json")
        refused(run, field)

    @pytest.mark.parametrize("field", ["_type", "predicateType", "predicate", "subject", "extra"])
    def test_of_the_statement(self, run, field):
        sign_statement(run, json.dumps(statement_of(run) | {field: "other"}))
        refused(run, field)

    @pytest.mark.parametrize(
        ("field", "value"), [("schema_version", 2), ("kind", "bench"), ("tokens.compared", "48")]
    )
    def test_of_the_report(self, run, field, value):
        edit_json(run / REPORT_FILE, field, value)
        sign_blindly(run)
        refused(run, f"malformed at {field}")


class TestClaimsAgainstEvidence:
    @pytest.mark.parametrize(
        ("field", "value", "message"),
        [
            ("tokens.mismatched", 0, "tokens.mismatched is 0"),
            ("tokens.compared", 10**6, "tokens.compared"),
            ("scenarios.0.tokens.compared", 25, "counts of scenario batched"),
            ("scenarios.1.first_bad_tokens.0.position", 6, "first bad tokens"),
            ("scenarios", [], "does not list"),
            ("metrics.gen_kl_error", 0.0, "gen_kl_error"),
            ("metrics.js_divergence_error", None, "js_divergence_error"),
            ("metrics.max_ulp", 4, "max_ulp"),
            ("bits_digest", "0" * 64, "bits_digest"),
            ("verdict", "CERTIFIED", "the findings give FAILED"),
        ],
    )
    def test_a_signed_falsehood_is_refused(self, run, field, value, message):
        edit_json(run / REPORT_FILE, field, value)
        report = Report.model_validate_json((run / REPORT_FILE).read_text())
        sign_statement(run, json.dumps(make_statement(report, described(run))))
        refused(run, message)

    def test_only_metrics_that_use_libm_may_move_in_their_last_digits(self, run):
        metrics = authenticate(run, trusted_keys(None)).report.metrics
        # What one ULP of expm1 does to the mean.
        moved = metrics.gen_kl_error + metrics.mean_abs_diff * 2**-52
        assert moved != metrics.gen_kl_error
        edit_json(run / REPORT_FILE, "metrics.gen_kl_error", moved)
        sign_blindly(run)
        assert authenticate(run, trusted_keys(None)).report.metrics.gen_kl_error == moved
        edit_json(run / REPORT_FILE, "metrics.max_abs_diff", metrics.max_abs_diff * (1 + 2**-51))
        sign_blindly(run)
        refused(run, "max_abs_diff")

    def test_evidence_must_be_well_formed(self, run):
        (run / EVIDENCE_FILE).write_bytes(sample_evidence().to_bytes()[:-1])
        sign_blindly(run)
        refused(run, f"{EVIDENCE_FILE} is malformed")


class TestLaxEncodings:
    @pytest.mark.parametrize(
        ("timings", "message"),
        [
            ('{"a": 1.0, "a": 2.0}', "'a' is repeated"),
            ('{"a": NaN}', "NaN is not a finite"),
            ('{"a": -Infinity}', "Infinity is not a finite"),
            ('{"a": 1e999}', "1e999 is not a finite"),
        ],
    )
    def test_in_the_report(self, run, timings, message):
        replace_in(run / REPORT_FILE, '"timings": {}', f'"timings": {timings}')
        sign_blindly(run)
        refused(run, message)

    def test_in_the_statement(self, run):
        sign_statement(run, '{"_type": 1, ' + json.dumps(statement_of(run))[1:])
        refused(run, "'_type' is repeated")

    def test_in_the_bundle(self, run):
        replace_in(run / SIGNATURE_FILE, "{", '{"mediaType": 1,')
        refused(run, "'mediaType' is repeated")

    def test_in_the_header_of_the_evidence(self, run):
        data = (run / EVIDENCE_FILE).read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        mask = json.dumps(json.loads(data[8:end])["mask"]).encode()
        header = b'{"mask":' + mask + b"," + data[9:end]
        (run / EVIDENCE_FILE).write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
        sign_blindly(run)
        refused(run, EVIDENCE_FILE)

    @pytest.mark.parametrize(
        "respell",
        [
            lambda text: text + "\n",
            lambda text: "!" + text,
            lambda text: text.rstrip("="),
            lambda text: text[:-3] + chr(ord(text[-3]) + 1) + "==",
        ],
        ids=["newline", "junk", "unpadded", "spare-bits"],
    )
    def test_in_base64(self, run, respell):
        bundle = json.loads((run / SIGNATURE_FILE).read_text())
        text = bundle["dsseEnvelope"]["signatures"][0]["sig"]
        replace_in(run / SIGNATURE_FILE, json.dumps(text), json.dumps(respell(text)))
        refused(run, "malformed at dsseEnvelope.signatures.0.sig")


class TestFilesOutsideTheFolder:
    def test_a_subjects_name_is_not_followed(self, run):
        (run.parent / REPORT_FILE).write_bytes((run / REPORT_FILE).read_bytes())
        statement = statement_of(run)
        outside = statement["subject"][0] | {"name": f"../{REPORT_FILE}"}
        sign_statement(run, json.dumps(statement | {"subject": [*statement["subject"], outside]}))
        refused(run, "subject does not fit")
        statement["subject"][0] = outside
        sign_statement(run, json.dumps(statement))
        refused(run, "not the file that was signed")

    def test_evidence_that_is_no_subject_is_not_believed(self, run):
        statement = statement_of(run)
        del statement["subject"][1]
        sign_statement(run, json.dumps(statement))
        refused(run, f"{EVIDENCE_FILE} is not the file that was signed")

    @pytest.mark.parametrize("name", FILES)
    def test_a_link_is_not_followed(self, run, name):
        (run / name).symlink_to((run / name).rename(run.parent / name))
        refused(run, "it is a link")


class TestUnboundedInput:
    @pytest.mark.parametrize("name", FILES)
    def test_a_huge_file(self, run, name):
        os.truncate(run / name, MAX_BYTES[name] + 1)
        refused(run, "is larger than")

    def test_a_pipe(self, run):
        (run / REPORT_FILE).unlink()
        os.mkfifo(run / REPORT_FILE)
        refused(run, "not a regular file")

    def test_deep_nesting(self, run):
        (run / SIGNATURE_FILE).write_text("[" * 1_000_000)
        refused(run, "nested too deeply")

    def test_endless_scenarios(self, run):
        scenario = json.loads((run / REPORT_FILE).read_text())["scenarios"][0]
        edit_json(run / REPORT_FILE, "scenarios", [scenario] * (MAX_SCENARIOS + 1))
        sign_blindly(run)
        refused(run, "more than 10,000 scenarios")
