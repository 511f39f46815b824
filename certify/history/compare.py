"""The two answers for each run of a history: its parity, and its bits."""

from collections.abc import Sequence
from typing import Literal

from certify.history.changes import Change, TaxChange, Timing, changes, taxes, timings
from certify.history.movement import Moved, Movement
from certify.report.divergence import Divergence
from certify.report.record import Record
from certify.report.schema import Metrics, Report, Source, Tokens, Verdict
from certify.signing.authenticate import SignedRun

Parity = Literal["holds", "restored", "tolerated", "weakened", "broken", "still_broken", "unknown"]
Bits = Literal["same", "same_where_shared", "moved", "not_comparable"]

STRENGTH: dict[Verdict, int] = {
    "CERTIFIED": 2,
    "WITHIN_TOLERANCE": 1,
    "FAILED": 0,
    "INCONCLUSIVE": 0,
}


class Entry(Record):
    folder: str
    created: str
    source: Source | None
    verdict: Verdict
    reasons: list[str]
    divergence: Divergence | None
    tokens: Tokens
    metrics: Metrics
    bits_digest: str
    seconds: float | None
    highest_tax: float | None
    key_id: str
    key_retired: bool


class Pairing(Record):
    """A run against its baseline. `before` and `after` index the history's runs."""

    before: int
    after: int
    parity: Parity
    bits: Bits
    parity_regressed: bool
    bits_regressed: bool  # The same bits were required, and `bits` is anything but "same".
    not_comparable: list[str]
    tokens: Moved | None
    changes: list[Change]
    speed: list[Timing]
    tax: list[TaxChange]

    @property
    def regressed(self) -> bool:
        return self.parity_regressed or self.bits_regressed


class History(Record):
    """Nothing is repeated from any report unless all are authentic: see `problems`."""

    problems: list[str] = []
    regression: bool = False
    self_signed: bool = False
    runs: list[Entry] = []
    comparisons: list[Pairing] = []

    @property
    def focus(self) -> Pairing:
        """The comparison to show in full: the first regression, or else the latest."""
        return next((it for it in self.comparisons if it.regressed), self.comparisons[-1])

    @property
    def exit_code(self) -> int:
        if self.problems or self.regression:
            return 1
        return 3 if self.runs[-1].verdict == "INCONCLUSIVE" else 0


def compare_runs(
    runs: Sequence[SignedRun], folders: Sequence[str], *, same_bits: bool, self_signed: bool
) -> History:
    """`runs` are in order, the oldest first."""
    pairings = [_pair(runs, after, same_bits) for after in range(1, len(runs))]
    return History(
        regression=any(pairing.regressed for pairing in pairings),
        self_signed=self_signed,
        runs=[_entry(run, folder) for run, folder in zip(runs, folders, strict=True)],
        comparisons=pairings,
    )


def _entry(run: SignedRun, folder: str) -> Entry:
    report = run.report
    return Entry(
        folder=folder,
        created=report.created,
        source=report.provenance.source,
        verdict=report.verdict,
        reasons=report.reasons,
        divergence=report.divergence,
        tokens=report.tokens,
        metrics=report.metrics,
        bits_digest=report.bits_digest,
        seconds=report.timings.get("total"),
        highest_tax=report.bench.highest_tax if report.bench else None,
        key_id=run.signer.key_id,
        key_retired=run.signer.retired,
    )


def _pair(runs: Sequence[SignedRun], after: int, same_bits: bool) -> Pairing:
    """The baseline is the latest comparable run, or failing that, the one before."""
    new = runs[after].report
    earlier = range(after - 1, -1, -1)
    before = next((i for i in earlier if not _obstacles(runs[i].report, new)), after - 1)
    old = runs[before].report

    obstacles = _obstacles(old, new)
    tokens = None if obstacles else Movement(runs[before], runs[after]).counts()
    bits: Bits
    if tokens is None or not tokens.shared:
        bits, tokens = "not_comparable", None
        obstacles = obstacles or ["no token has the same scenario, request and context in both"]
    elif tokens.moved:
        bits = "moved"
    else:
        bits = "same" if old.bits_digest == new.bits_digest else "same_where_shared"
    parity = _parity(old.verdict, new.verdict)
    return Pairing(
        before=before,
        after=after,
        parity=parity,
        bits=bits,
        # A baseline that crashed is no excuse for a failure.
        parity_regressed=STRENGTH[new.verdict] < STRENGTH[old.verdict] or parity == "broken",
        bits_regressed=same_bits and bits != "same",
        not_comparable=obstacles,
        tokens=tokens,
        changes=changes(old, new),
        speed=timings(old, new),
        tax=taxes(old, new),
    )


def _obstacles(before: Report, after: Report) -> list[str]:
    """Why these two runs' bits say nothing of each other."""
    reports = {"earlier": before, "later": after}
    if empty := [name for name, report in reports.items() if not report.tokens.compared]:
        return [f"the {name} run compared no token" for name in empty]
    if before.bits_digest == after.bits_digest:
        return []
    return [f"the runs differ in {it.key}" for it in changes(before, after) if it.is_input]


def _parity(before: Verdict, after: Verdict) -> Parity:
    match after:
        case "CERTIFIED":
            return "restored" if before in ("FAILED", "WITHIN_TOLERANCE") else "holds"
        case "WITHIN_TOLERANCE":
            return "weakened" if before == "CERTIFIED" else "tolerated"
        case "FAILED":
            return "still_broken" if before == "FAILED" else "broken"
    return "unknown"
