"""What `diff` and `compare_logprobs` answer."""

from typing import Literal

from certify.report.record import Record
from certify.report.schema import Metrics, Scope, Tokens, Verdict


class Step(Record):
    step: int
    sources: list[str]
    tokens: Tokens
    metrics: Metrics
    doubts: list[str]  # Unscored samples and sentinels.


class BadSequence(Record):
    source: str
    place: str  # Such as "line 7".
    step: int
    compared: int
    bad: int  # Tokens at which anything differs or is not finite.
    max_abs_diff: float | None  # None is not finite.
    # The first bad token. Its position counts the prompt, where the dump has one.
    position: int
    token_id: int | None
    generation_logprob: float | None
    training_logprob: float | None


class Positions(Record):
    """From each sequence's `first` compared token to its `last`, counting from 0."""

    first: int
    last: int
    compared: int
    mismatched: int


class Diff(Record):
    """`verdict`, `reasons`, `scope`, `tokens` and `metrics` are those of a report."""

    kind: Literal["dump"] = "dump"
    verdict: Verdict
    reasons: list[str]
    scope: Scope
    tokens: Tokens
    metrics: Metrics
    first_bad_step: int | None
    steps: list[Step]
    worst_sequences: list[BadSequence]
    by_position: list[Positions]
    folder: str | None = None  # Of the signed report.
    unread: list[str] = []  # What a folder holds that may be a dump, and was not read.
    error: str | None = None  # Why the report is not where it was asked for.

    @property
    def certified(self) -> bool:
        return self.verdict == "CERTIFIED"

    def __str__(self) -> str:
        """One line, for a log."""
        return f"{self.verdict}: {'; '.join(self.reasons) or f'{self.tokens.compared:,} tokens'}"

    def __bool__(self) -> bool:
        """So that `assert compare_logprobs(...)` can fail."""
        return self.certified
