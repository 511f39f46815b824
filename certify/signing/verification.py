"""The answer of `verify`: a folder is authentic, and meets the gate."""

from pathlib import Path

from certify.report.read import InvalidReport
from certify.report.record import Record
from certify.report.schema import Source, Tokens, Verdict
from certify.signing.authenticate import authenticate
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
    source: Source | None = None
    bits_digest: str | None = None
    key_id: str | None = None
    self_signed: bool = False


def verify_folder(folder: Path, gate: Gate, trust_file: Path | None) -> Verification:
    trusted = trusted_keys(trust_file)
    try:
        run = authenticate(folder, trusted)
    except InvalidReport as error:
        return Verification(verified=False, problems=[str(error)])
    report = run.report
    problems = gate.objections(report)
    return Verification(
        verified=not problems,
        problems=problems,
        caveats=list(gate.caveats(report)),
        verdict=report.verdict,
        kind=report.kind,
        tokens=report.tokens,
        source=report.provenance.source,
        bits_digest=report.bits_digest,
        key_id=run.signer.key_id,
        self_signed=trust_file is None,
    )
