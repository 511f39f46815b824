"""What is signed: an in-toto statement with the test-result predicate.

`verify` builds the statement again and compares, so a change here must keep old ones passing.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from certify.report.schema import Report, ScenarioResult

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://in-toto.io/attestation/test-result/v0.1"
RESULTS = {"CERTIFIED": "PASSED", "WITHIN_TOLERANCE": "WARNED"}


def describe(name: str, data: bytes) -> dict[str, Any]:
    return {"name": name, "digest": {"sha256": hashlib.sha256(data).hexdigest()}}


def make_statement(report: Report, files: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`files` are the signed files, as `describe` gives them."""
    subjects = list(files)
    if source := report.provenance.source:
        subjects.append({"name": "source", "digest": {"gitCommit": source.commit}})
    config = json.dumps(report.config, sort_keys=True, separators=(",", ":"))
    return {
        "_type": STATEMENT_TYPE,
        "subject": subjects,
        "predicateType": PREDICATE_TYPE,
        "predicate": {
            "result": RESULTS.get(report.verdict, "FAILED"),
            "configuration": [describe("config", config.encode())],
            "passedTests": [each.name for each in report.scenarios if _passed(each)],
            "failedTests": [each.name for each in report.scenarios if not _passed(each)],
        },
    }


def _passed(scenario: ScenarioResult) -> bool:
    tokens = scenario.tokens
    return tokens.compared > 0 and not (tokens.differ or tokens.non_finite or scenario.unmet)
