"""The page of `verify`."""

from collections.abc import Iterator
from pathlib import Path

from certify.signing.verification import Verification
from certify.views import words
from certify.views.page import Case, Page, Row, section


def verification_page(result: Verification, folder: Path) -> Page:
    rows = [*_summary(result), ("folder", str(folder))]
    passed = result.verified
    return Page(
        "VERIFIED" if passed else "NOT VERIFIED",
        "good" if passed else "bad",
        [section("Summary", rows)],
        str(folder),
        [Case("verify", "passed" if passed else "failure", "; ".join(result.problems))],
        records=[("field", "value"), ("verified", words.value(passed)), *rows],
    )


def _summary(result: Verification) -> Iterator[Row]:
    yield from (("problem", problem) for problem in result.problems)
    if result.tokens is not None:
        trust = "self-signed, with this user's own key" if result.self_signed else "trusted"
        yield "verdict", f"{result.verdict}, over {result.tokens.compared:,} tokens"
        yield "source", words.commit(result.source)
        yield "signer", f"{result.key_id} ({trust})"
    if result.verified:
        yield from (("caveat", caveat) for caveat in result.caveats)
