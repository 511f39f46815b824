"""A tolerance forgives only what it measures, and earlier reports keep their verdicts."""

import json

import pytest

from certify.report import REPORT_FILE
from certify.report.read import InvalidReport
from certify.report.schema import RoutingFlips
from certify.signing.bundle import sign_folder
from certify.signing.keys import signing_key
from tests.certify.samples import (
    certify,
    edit_json,
    nudged,
    sample_config,
    sample_evidence,
    sample_report,
    write_run,
)

CONFIG = sample_config(tolerance={"max_abs_diff": 1e-4})
FIRST, LATER = 11 + 5, 44 + 5  # One token of request 1, in each scenario.
FAR = 2**22
RAW = "generation_logprobs", "training_logprobs"
PROCESSED = "generation_processed_logprobs", "training_processed_logprobs"
ROWS = "generation_digests", "training_digests"
FLIPPED = RoutingFlips(compared=10, flipped=1, replayed=False)


def judged(evidence, **fields):
    report = sample_report(evidence, config=CONFIG, **fields)
    return report.verdict, "\n".join(report.reasons)


@pytest.mark.parametrize(
    ("tokens", "names", "reason"),
    [
        ([FIRST, LATER], RAW[:1], "max_abs_diff is"),
        ([FIRST, LATER], PROCESSED[:1], "max_abs_diff of the processed logprobs is"),
        ([LATER], RAW, "max_abs_diff between generation's schedules"),
        ([LATER], PROCESSED, "processed logprobs between generation's schedules"),
    ],
)
def test_each_gap_between_logprobs_is_bounded(tokens, names, reason):
    assert judged(nudged(sample_evidence(), tokens, *names))[0] == "WITHIN_TOLERANCE"
    verdict, reasons = judged(nudged(sample_evidence(), tokens, *names, by=FAR))
    assert verdict == "FAILED" and reason in reasons


@pytest.mark.parametrize(
    ("tokens", "names", "fields", "reason"),
    [
        ([FIRST, LATER], ROWS[:1], {}, "logits rows differ"),
        ([LATER], ROWS, {}, "changed with the schedule"),
        ([], (), {"routing": FLIPPED}, "experts flipped"),
    ],
)
def test_a_difference_with_no_size_passes_only_beside_the_logprobs_that_it_moves(
    tokens, names, fields, reason
):
    verdict, reasons = judged(nudged(sample_evidence(), tokens, *names), **fields)
    assert verdict == "FAILED" and reason in reasons and "does not cover" in reasons
    assert judged(nudged(sample_evidence(1), tokens, *names), **fields)[0] == "WITHIN_TOLERANCE"


@pytest.fixture
def far_apart(tmp_path):
    evidence = nudged(sample_evidence(), [FIRST, LATER], PROCESSED[0], by=FAR)
    return write_run(tmp_path / "run", evidence=evidence, config=CONFIG)


@pytest.mark.parametrize(("field", "value"), [("gaps", {}), ("gaps.processed.max_abs_diff", 0.0)])
def test_the_gaps_are_recounted(far_apart, field, value):
    edit_json(far_apart / REPORT_FILE, field, value)
    edit_json(far_apart / REPORT_FILE, "verdict", "WITHIN_TOLERANCE")
    with pytest.raises(InvalidReport, match="evidence: gaps"):
        sign_folder(far_apart, signing_key(None))


def test_a_report_of_the_first_rules_verifies_and_says_what_todays_find(far_apart, capsys):
    report = json.loads((far_apart / REPORT_FILE).read_text()) | {"verdict": "WITHIN_TOLERANCE"}
    del report["rules_version"], report["gaps"], report["config_digest"]
    (far_apart / REPORT_FILE).write_text(json.dumps(report))
    sign_folder(far_apart, signing_key(None))
    code, out, _ = certify(capsys, "verify", far_apart, "--require", "verdict=WITHIN_TOLERANCE")
    assert code == 0 and "today's give FAILED: max_abs_diff of the processed logprobs" in out
