"""The page of `verify`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from certify.report.schema import Import
from certify.signing.verification import Verification
from certify.views import words
from certify.views.page import Case, Page, Row, section
from certify.views.scope import scope_rows, setup_rows


def verification_page(result: Verification, folder: Path) -> Page:
    rows = [*_summary(result), ("folder", str(folder))]
    passed = result.verified
    skipped = result.scope.not_covered if result.scope else {}
    said = "; ".join(map(": ".join, rows) if passed else result.problems)
    cases = [Case("verify", "passed" if passed else "failure", said)]
    cases += [Case(name, "skipped", why) for name, why in skipped.items()]
    return Page(
        "VERIFIED" if passed else "NOT VERIFIED",
        "good" if passed else "bad",
        [section("Summary", rows)],
        str(folder),
        cases,
        records=[("field", "value"), ("verified", words.value(passed)), *rows],
    )


def _summary(result: Verification) -> Iterator[Row]:
    yield from (("problem", problem) for problem in result.problems)
    if result.tokens and result.scope:
        trust = "self-signed, with this user's own key" if result.self_signed else "trusted"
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
