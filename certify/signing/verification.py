"""The answer of `verify`: a folder is authentic, and meets the gate."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field, JsonValue

from certify.comparison.metrics import measure_gaps
from certify.comparison.verdict import judge
from certify.report.divergence import Divergence
from certify.report.read import InvalidReport
from certify.report.record import Record
from certify.report.schema import RULES_VERSION, Import, Report, Scope, Source, Tokens, Verdict
from certify.signing.authenticate import SignedRun, authenticate
from certify.signing.requirements import Gate
from certify.signing.trust import trusted_keys


class Verification(Record):
    """Nothing is repeated from a report until it is known to be authentic."""

    verified: bool
    problems: list[str]
    caveats: list[str] = []
    verdict: Verdict | None = None
    kind: str | None = None
    tokens: Tokens | None = None
    model: str | None = None
    suite: str | None = None
    scope: Scope | None = None
    config: dict[str, JsonValue] | None = None
    imports: list[Import] | None = None
    source: Source | None = None
    bits_digest: str | None = None
    key_id: str | None = None
    self_signed: bool = False
    divergence: Divergence | None = None
    report: Report | None = Field(None, exclude=True)  # For the page.


def verify_folder(folder: Path, gate: Gate, trust_file: Path | None) -> Verification:
    trusted = trusted_keys(trust_file)
    try:
        run = authenticate(folder, trusted)
    except InvalidReport as error:
        return Verification(verified=False, problems=[str(error)])
    report = run.report
    model, suite = report.setting("model.name"), report.setting("suite")
    problems = gate.objections(report)
    return Verification(
        verified=not problems,
        problems=problems,
        caveats=[*gate.caveats(report), *_earlier_rules(run)],
        verdict=report.verdict,
        kind=report.kind,
        tokens=report.tokens,
        model=model if isinstance(model, str) else None,
        suite=suite if isinstance(suite, str) else None,
        scope=report.scope,
        config=report.config,
        imports=report.provenance.imports,
        source=report.provenance.source,
        bits_digest=report.bits_digest,
        key_id=run.signer.key_id,
        self_signed=trust_file is None,
        divergence=report.divergence,
        report=report,
    )


def _earlier_rules(run: SignedRun) -> Iterator[str]:
    """A report keeps the verdict of its own rules, and says what today's would make of it."""
    report = run.report
    if report.rules_version == RULES_VERSION:
        return
    gaps = measure_gaps(run.evidence) if report.tolerance else {}
    today = report.model_copy(update={"rules_version": RULES_VERSION, "gaps": gaps})
    verdict, reasons = judge(today)
    if verdict != report.verdict:
        yield f"the verdict is by earlier rules, and today's give {verdict}: {'; '.join(reasons)}"
