"""Running totals over batches, in memory that does not grow with the number of tokens."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from certify.commands.diff.result import BadSequence, Positions, Step
from certify.comparison.bits import Comparison, finite_or_none
from certify.comparison.metrics import Sums
from certify.dumps.batch import UNKNOWN_TOKEN, Batch
from certify.dumps.remarks import DOUBTS, Remark, screen
from certify.report.evidence import Evidence
from certify.report.schema import Tokens

WORST = 10
BUCKETS = 64  # Positions 0, 1, 2 to 3, 4 to 7, and so on.


@dataclass
class Totals:
    sources: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    sums: Sums = field(default_factory=Sums)
    remarks: Counter[Remark] = field(default_factory=Counter)
    examples: dict[Remark, str] = field(default_factory=dict)

    @property
    def tokens(self) -> Tokens:
        return Tokens(**{name: self.counts[name] for name in Tokens.model_fields})

    def doubts(self) -> list[str]:
        remarks = self.remarks.copy()
        if remarks[Remark.CERTAIN] == self.counts["compared"]:
            remarks[Remark.ALL_CERTAIN] = remarks[Remark.CERTAIN]
        examples = {it: f". The first is {example}" for it, example in self.examples.items()}
        return [it.value.format(remarks[it]) + examples.get(it, "") for it in DOUBTS if remarks[it]]


class Tally:
    def __init__(self) -> None:
        self.total = Totals()
        self.worst: list[BadSequence] = []
        self.unread: list[str] = []
        self._steps: defaultdict[int, Totals] = defaultdict(Totals)
        self._compared = np.zeros(BUCKETS, np.int64)
        self._mismatched = np.zeros(BUCKETS, np.int64)

    def add(self, batch: Batch) -> Evidence:
        """Return the batch's evidence as it was counted."""
        evidence, remarks = screen(batch.evidence)
        comparison = Comparison(evidence)
        counts, sums = dict(comparison.tokens()), Sums.of(evidence)
        for totals in self.total, self._steps[batch.step]:
            totals.sources[batch.source] = None
            totals.counts.update(counts)
            totals.sums += sums
            totals.remarks += remarks + batch.remarks
            totals.examples = batch.examples | totals.examples
        self._add_positions(comparison)
        self.worst = sorted(self.worst + _worst(batch, comparison), key=_badness)[:WORST]
        return evidence

    def steps(self) -> list[Step]:
        return [
            Step(
                step=step,
                sources=list(totals.sources),
                tokens=totals.tokens,
                metrics=totals.sums.metrics(),
                doubts=totals.doubts(),
            )
            for step, totals in sorted(self._steps.items())
        ]

    def by_position(self) -> list[Positions]:
        return [
            Positions(
                first=2**bucket // 2,
                last=2**bucket - 1,
                compared=int(self._compared[bucket]),
                mismatched=int(self._mismatched[bucket]),
            )
            for bucket in np.flatnonzero(self._compared).tolist()
        ]

    def _add_positions(self, comparison: Comparison) -> None:
        mask = comparison.evidence.mask
        counts = comparison.evidence.count(mask)
        positions = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        _, buckets = np.frexp(positions)
        self._compared += np.bincount(buckets, minlength=BUCKETS)
        mismatched = comparison.flags["mismatched"][mask]
        self._mismatched += np.bincount(buckets[mismatched], minlength=BUCKETS)


def _badness(sequence: BadSequence) -> tuple[float, int]:
    gap = math.inf if sequence.max_abs_diff is None else sequence.max_abs_diff
    return -gap, -sequence.bad


def _worst(batch: Batch, comparison: Comparison) -> list[BadSequence]:
    evidence = comparison.evidence
    generation, training = evidence.generation_logprobs, evidence.training_logprobs
    indices, counts = np.flatnonzero(comparison.bad), evidence.count(comparison.bad)
    sequences = np.flatnonzero(counts)
    if not len(sequences):
        return []
    counts = counts[sequences]
    starts = counts.cumsum() - counts
    with np.errstate(invalid="ignore"):
        gaps = np.abs(training[indices].astype(np.float64) - generation[indices])
    gaps = np.maximum.reduceat(np.where(np.isnan(gaps), np.inf, gaps), starts)
    found = []
    for rank in np.lexsort((-counts, -gaps))[:WORST]:
        span, first = evidence.span(sequences[rank]), indices[starts[rank]]
        token_id = int(evidence.token_ids[first])
        sequence = BadSequence(
            source=batch.source,
            place=f"{batch.unit} {batch.places[sequences[rank]]}",
            step=batch.step,
            compared=int(evidence.mask[span].sum()),
            bad=int(counts[rank]),
            max_abs_diff=finite_or_none(gaps[rank]),
            position=int(first) - span.start,
            token_id=None if token_id == UNKNOWN_TOKEN else token_id,
            generation_logprob=finite_or_none(generation[first]),
            training_logprob=finite_or_none(training[first]),
        )
        found.append(sequence)
    return found
