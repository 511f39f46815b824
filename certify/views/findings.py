"""What a run found, in the order in which a reviewer needs it. Each count is said once."""

from collections.abc import Iterator, Sequence

from certify.comparison.verdict import DIFFERENCES
from certify.core.schema import ROLES
from certify.report.divergence import Divergence
from certify.report.schema import Report, Tokens
from certify.views import words
from certify.views.fixes import fixes, replaced_kernels
from certify.views.page import Row


def lead_rows(report: Report) -> Iterator[Row]:
    """The operator, its trigger, the user's kernel and the fix. A pass has none of them."""
    yield from place_rows(report.divergence)
    if report.verdict != "FAILED":
        return
    sides: dict[str, list[str]] = {}
    for (role, operator), target in replaced_kernels(report).items():
        sides.setdefault(f"{target} replaces {operator}", []).append(role)
    yield from (("kernel", f"{it} in {' and '.join(roles)}") for it, roles in sides.items())
    yield from (("fix", fix) for fix in fixes(report))


def place_rows(divergence: Divergence | None) -> Iterator[Row]:
    if divergence is None:
        return
    yield "operator", words.operator_place(divergence)
    if divergence.trigger:
        yield "trigger", divergence.trigger
    elif divergence.inconsistent == []:
        yield "trigger", "none found: each side agrees with itself, but not with the other"
    elif divergence.inconsistent:
        yield "trigger", f"none confirmed: {words.inconsistent(divergence)}"


def count_rows(report: Report) -> Iterator[Row]:
    tokens = report.tokens
    yield "tokens", words.counts(tokens, leave_out=("non_finite", *(f"{it}_drift" for it in ROLES)))
    drift = {role: getattr(tokens, f"{role}_drift") for role in ROLES}
    if sides := [f"{count:,} of {role}'s" for role, count in drift.items() if count]:
        yield "drift", f"{' and '.join(sides)} results changed with the schedule"
    yield from (("reason", reason) for reason in other_reasons(report.reasons, tokens))


def other_reasons(reasons: Sequence[str], tokens: Tokens) -> list[str]:
    """Less those that only spell out one of the counts."""
    counts = dict(tokens)
    counted = {f"{counts[it]:,} of {tokens.compared:,} {how}" for it, how in DIFFERENCES.items()}
    return [reason for reason in reasons if reason not in counted]
