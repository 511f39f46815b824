"""The two answers for each run of a history: its parity, and its bits."""

from collections.abc import Sequence
from itertools import chain
from typing import Literal

from certify.commands.compare import comparable
from certify.commands.compare.changes import Change, StageTime, TaxChange, changes, taxes, timings
from certify.commands.compare.files import changed_files
from certify.commands.compare.movement import Moved, Movement
from certify.report.divergence import Divergence
from certify.report.record import Record
from certify.report.schema import Metrics, Source, Tokens, Verdict
from certify.signing.authenticate import SignedRun

Parity = Literal[
    "holds",
    "restored",
    "tolerated",
    "weakened",
    "broken",
    "still_broken",
    "unknown",
    "not_comparable",
]
Bits = Literal["same", "same_where_shared", "moved", "not_comparable"]

STRENGTH: dict[Verdict, int] = {
    "CERTIFIED": 2,
    "WITHIN_TOLERANCE": 1,
    "FAILED": 0,
    "INCONCLUSIVE": 0,
}
# These say that nothing got worse. A worse verdict is a regression whatever it follows.
NEED_A_BASELINE = ("holds", "restored", "tolerated", "still_broken")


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
    not_comparable: list[str]  # Why `bits` or `parity` is that.
    versions: list[str]  # Those of the suite and of the synthetic weights, where they differ.
    dropped: list[str]  # Scenarios that only the earlier run has.
    tokens: Moved | None
    changes: list[Change]
    files: list[str]  # The source files that changed, as far as that is known.
    speed: list[StageTime]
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
        """The one to show in full: the first regression, the first break, or else the latest."""
        regressions = (it for it in self.comparisons if it.regressed)
        return next(chain(regressions, self.breaks), self.comparisons[-1])

    @property
    def breaks(self) -> list[Pairing]:
        """Where parity cannot be followed. Later runs make up for a first one that crashed."""
        return [
            it
            for it in self.comparisons
            if it.parity == "not_comparable"
            and (it is self.comparisons[-1] or self.runs[it.before].verdict != "INCONCLUSIVE")
        ]

    @property
    def exit_code(self) -> int:
        if self.problems or self.regression:
            return 1
        return 3 if self.breaks or self.runs[-1].verdict == "INCONCLUSIVE" else 0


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
    before = next(
        (i for i in earlier if not comparable.other_inputs(runs[i].report, new)), after - 1
    )
    old = runs[before].report

    obstacles = comparable.other_inputs(old, new)
    tokens = None if obstacles else Movement(runs[before], runs[after]).counts()
    versions = list(comparable.other_versions(old, new).values())
    bits: Bits
    if tokens is None or not tokens.shared:
        bits, tokens = "not_comparable", None
        obstacles = obstacles or ["no token has the same scenario, request and context in both"]
    elif tokens.moved and versions:
        bits, tokens, obstacles = "not_comparable", None, versions
    elif tokens.moved:
        bits = "moved"
    else:
        bits = "same" if old.bits_digest == new.bits_digest else "same_where_shared"
    parity = _parity(old.verdict, new.verdict)
    if STRENGTH[new.verdict] > STRENGTH[old.verdict]:
        obstacles = obstacles or list(comparable.not_retried(old, new))
    if obstacles and parity in NEED_A_BASELINE:
        parity = "not_comparable"
    changed = changes(old, new)
    return Pairing(
        before=before,
        after=after,
        parity=parity,
        bits=bits,
        # A baseline that crashed is no excuse for a failure.
        parity_regressed=STRENGTH[new.verdict] < STRENGTH[old.verdict] or parity == "broken",
        bits_regressed=same_bits and bits != "same",
        not_comparable=obstacles,
        versions=versions,
        dropped=comparable.dropped_scenarios(old, new),
        tokens=tokens,
        changes=changed,
        files=changed_files(old, new, changed),
        speed=timings(old, new),
        tax=taxes(old, new),
    )


def _parity(before: Verdict, after: Verdict) -> Parity:
    match after:
        case "CERTIFIED":
            return "restored" if before in ("FAILED", "WITHIN_TOLERANCE") else "holds"
        case "WITHIN_TOLERANCE":
            return "weakened" if before == "CERTIFIED" else "tolerated"
        case "FAILED":
            return "still_broken" if before == "FAILED" else "broken"
    return "unknown"
