"""The page of `verify`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from certify.report.schema import EXIT_CODES, Import
from certify.signing.verification import Verification
from certify.views import words
from certify.views.findings import count_rows, lead_rows
from certify.views.page import Case, Page, Row, section
from certify.views.scope import scope_rows, setup_rows


def verification_page(result: Verification, folder: Path) -> Page:
    rows = [*_summary(result), ("folder", str(folder))]
    passed = result.verified
    skipped = result.scope.not_covered if result.scope else {}
    said = "; ".join(map(": ".join, rows if passed else _objections(result)))
    cases = [Case("verify", "passed" if passed else "failure", said)]
    cases += [Case(name, "skipped", why) for name, why in skipped.items()]
    return Page(
        "VERIFIED" if passed else "NOT VERIFIED",
        "good" if passed else "bad",
        [section("Summary", rows)],
        str(folder),
        cases,
        records=[("field", "value"), ("verified", words.value(passed)), *rows],
        commit=words.short_commit(result.source),
    )


def _objections(result: Verification) -> Iterator[Row]:
    """A run that did not pass leads with what it found, in place of its reasons."""
    report, problems = result.report, result.problems
    if report and EXIT_CODES[report.verdict]:
        yield from lead_rows(report)
        yield from count_rows(report)
        problems = [it.removesuffix(f": {'; '.join(report.reasons)}") for it in problems]
    yield from (("problem", problem) for problem in problems)


def _summary(result: Verification) -> Iterator[Row]:
    yield from _objections(result)
    if result.verdict and result.tokens and result.scope:
        trust = "self-signed, with this user's own key" if result.self_signed else "trusted"
        if not EXIT_CODES[result.verdict]:
            yield "verdict", f"{result.verdict}, over {result.tokens.compared:,} tokens"
        yield from setup_rows(result.config or {}, result.scope)
        yield "device", result.scope.device or "unknown"
        yield from scope_rows(result.scope)
        yield "source", words.commit(result.source)
        if result.source:
            yield "code from it", _code(result.imports)
        yield "signer", f"{result.key_id} ({trust})"
    if result.verified:
        yield from (("caveat", caveat) for caveat in result.caveats)


def _code(imports: Sequence[Import] | None) -> str:
    if imports is None:
        return "unknown: the report does not record where its code was imported from"
    held = (it for it in imports if it.in_commit != "absent")
    names = (it.name + " (another version ran)" * (it.in_commit == "differs") for it in held)
    return words.listing(dict.fromkeys(names))
