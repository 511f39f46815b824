"""Derive again everything that a report says of its evidence."""

import math
from collections.abc import Iterator

from certify.comparison.bits import MAX_LISTED, Comparison
from certify.comparison.metrics import measure, measure_gaps
from certify.comparison.verdict import judge
from certify.report.evidence import Evidence
from certify.report.read import InvalidReport
from certify.report.schema import Metrics, Report

# These need no exp or log, so every machine computes the same value.
EXACT_METRICS = {"max_ulp", "max_abs_diff"}
LAST_DIGITS = 1e-13


def audit(report: Report, evidence: Evidence) -> None:
    """Raise `InvalidReport` at the first claim that the evidence does not bear out."""
    for disagreement in _disagreements(report, evidence):
        raise InvalidReport(f"the report disagrees with its evidence: {disagreement}")


def _disagreements(report: Report, evidence: Evidence) -> Iterator[str]:
    if ((evidence.scenario < 0) | (evidence.scenario >= len(report.scenarios))).any():
        yield "the evidence has a scenario that the report does not list"
    comparison = Comparison(evidence)
    counted = comparison.tokens()
    for name, count in report.tokens:
        if count != getattr(counted, name):
            yield f"tokens.{name} is {count}, and the evidence gives {getattr(counted, name)}"
    for index, scenario in enumerate(report.scenarios):
        if scenario.tokens != comparison.tokens(index):
            yield f"the counts of scenario {scenario.name} are not those of the evidence"
        # Older reports list every bad sequence.
        most = max(MAX_LISTED // len(report.scenarios), len(scenario.first_bad_tokens))
        if scenario.first_bad_tokens != comparison.first_bad_tokens(index, most):
            yield f"the first bad tokens of scenario {scenario.name} are not those of the evidence"
    yield from _wrong_metrics("metrics", report.metrics, measure(evidence))
    gaps = measure_gaps(evidence) if report.tolerance and report.rules_version > 1 else {}
    if report.gaps.keys() != gaps.keys():
        yield f"gaps lists {sorted(report.gaps)}, and the evidence gives {sorted(gaps)}"
    for name in gaps.keys() & report.gaps.keys():
        yield from _wrong_metrics(f"gaps.{name}", report.gaps[name], gaps[name])
    if report.bits_digest != evidence.bits_digest():
        yield "bits_digest is not that of the evidence"
    verdict, _ = judge(report)
    if report.verdict != verdict:
        yield f"the verdict is {report.verdict}, and the findings give {verdict}"


def _wrong_metrics(field: str, claims: Metrics, truth: Metrics) -> Iterator[str]:
    # exp and log differ between machines in their last digits. The KL metrics subtract d from
    # expm1(d), so their error is relative to d, and not to their own far smaller value.
    slack = LAST_DIGITS * min(truth.mean_abs_diff or 0, 1)
    for name, measured in truth:
        claimed = getattr(claims, name)
        if name in EXACT_METRICS or None in (claimed, measured) or truth.max_ulp == 0:
            agree = claimed == measured
        else:
            agree = math.isclose(claimed, measured, rel_tol=LAST_DIGITS, abs_tol=slack)
        if not agree:
            yield f"{field}.{name} is {claimed}, and the evidence gives {measured}"
