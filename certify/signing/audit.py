"""Derive again everything that a report says of its evidence."""

import math
from collections.abc import Iterator

from certify.comparison.bits import Comparison
from certify.comparison.metrics import measure
from certify.comparison.verdict import judge
from certify.report.evidence import Evidence
from certify.report.read import InvalidReport
from certify.report.schema import Report

# These need no exp or log, so every machine computes the same value.
EXACT_METRICS = {"max_ulp", "max_abs_diff"}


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
        if scenario.first_bad_tokens != comparison.first_bad_tokens(index):
            yield f"the first bad tokens of scenario {scenario.name} are not those of the evidence"
    for name, measured in measure(evidence):
        claimed = getattr(report.metrics, name)
        if claimed != measured and (name in EXACT_METRICS or not _close(claimed, measured)):
            yield f"metrics.{name} is {claimed}, and the evidence gives {measured}"
    if report.bits_digest != evidence.bits_digest():
        yield "bits_digest is not that of the evidence"
    verdict, _ = judge(report)
    if report.verdict != verdict:
        yield f"the verdict is {report.verdict}, and the findings give {verdict}"


def _close(claimed: float | None, measured: float | None) -> bool:
    """Equal but for the last digits of exp and log, which differ between machines.

    The KL metrics take d from expm1(d). For d near 1e-7 that leaves an error of 1e-23 in 1e-14.
    """
    if claimed is None or measured is None:
        return False
    return math.isclose(claimed, measured, rel_tol=1e-9, abs_tol=1e-21)
