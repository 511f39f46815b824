"""Compare the evidence's bits, as integers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.report.evidence import RESULTS, Evidence
from certify.report.schema import BadToken, Tokens

MAX_LISTED = 100_000  # Bad sequences in a report, which its scenarios share equally.


def bits(values: NDArray[Any]) -> NDArray[Any]:
    return values.view(f"<i{values.itemsize}")


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def common_prefix(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    unequal = np.flatnonzero(first[:length] != second[:length])
    return int(unequal[0]) if len(unequal) else length


def repeats(evidence: Evidence) -> Iterator[tuple[slice, slice, int]]:
    """A request's first sequence of a step, a later one, and how many tokens they share."""
    firsts: dict[tuple[int, int], slice] = {}
    keys = zip(evidence.step.tolist(), evidence.request.tolist(), strict=True)
    for sequence, key in enumerate(keys):
        span = evidence.span(sequence)
        first = firsts.setdefault(key, span)
        if first is not span:
            yield first, span, common_prefix(evidence.token_ids[first], evidence.token_ids[span])


class Comparison:
    """A flag for each token and each way in which it can be bad."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        logprobs = [
            evidence.generation_logprobs,
            evidence.training_logprobs,
            evidence.generation_processed_logprobs,
            evidence.training_processed_logprobs,
        ]
        flags = {
            "mismatched": self._across("logprobs"),
            "processed_mismatched": self._across("processed_logprobs"),
            "rows_mismatched": self._across("digests"),
            "non_finite": ~np.logical_and.reduce([np.isfinite(values) for values in logprobs]),
            "generation_drift": self._drift("generation"),
            "training_drift": self._drift("training"),
        }
        self.flags = {name: flag & evidence.mask for name, flag in flags.items()}
        self.bad = np.logical_or.reduce(list(self.flags.values()))
        self._counts = {
            name: evidence.count(flag)
            for name, flag in (self.flags | {"compared": evidence.mask}).items()
        }

    def tokens(self, scenario: int | None = None) -> Tokens:
        chosen = slice(None) if scenario is None else self.evidence.scenario == scenario
        return Tokens(**{name: int(count[chosen].sum()) for name, count in self._counts.items()})

    def first_bad_tokens(self, scenario: int, most: int | None = None) -> list[BadToken]:
        evidence = self.evidence
        found: list[BadToken] = []
        for sequence in np.flatnonzero(evidence.scenario == scenario).tolist():
            if len(found) == most:
                break
            span = evidence.span(sequence)
            if self.bad[span].any():
                position = int(self.bad[span].argmax())
                index = span.start + position
                token = BadToken(
                    sequence=sequence,
                    position=position,
                    token_id=int(evidence.token_ids[index]),
                    generation_logprob=finite_or_none(evidence.generation_logprobs[index]),
                    training_logprob=finite_or_none(evidence.training_logprobs[index]),
                )
                found.append(token)
        return found

    def _bits(self, role: str, name: str) -> NDArray[Any]:
        return bits(getattr(self.evidence, f"{role}_{name}"))

    def _across(self, name: str) -> NDArray[np.bool_]:
        return self._bits("generation", name) != self._bits("training", name)

    def _drift(self, role: str) -> NDArray[np.bool_]:
        """Where a side differs from its first result for the same request and step.

        Both sides can change with the schedule in the same way, and so still agree.
        """
        evidence = self.evidence
        drift = np.zeros(len(evidence.mask), bool)
        for first, span, shared in repeats(evidence):
            for name in RESULTS:
                # Where the tokens part, the logits row still had the same context.
                length = shared + 1 if name == "digests" else shared
                length = min(length, first.stop - first.start, span.stop - span.start)
                values = self._bits(role, name)
                unequal = values[first][:length] != values[span][:length]
                drift[span][:length] |= unequal & evidence.mask[first][:length]
        return drift
