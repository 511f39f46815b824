"""A diff, laid out for reading."""

from collections.abc import Iterator

from certify.commands.diff.result import BadSequence, Diff, Positions
from certify.report.schema import Metrics, Tokens
from certify.views.page import Page, Row, section
from certify.views.words import FLOAT32_DIGITS, TONES, number

METRICS = ("gen_kl_error", "token_mult_prob_error", "max_abs_diff", "max_ulp")


def diff_page(diff: Diff) -> Page:
    steps = [(str(step.step), *_cells(step.tokens, step.metrics)) for step in diff.steps]
    positions = diff.by_position if diff.tokens.mismatched else []
    sections = [
        section("Summary", _summary(diff)),
        section("Steps", steps, ("step", "compared", "mismatched", *METRICS)),
        section(
            "Worst sequences",
            map(_sequence, diff.worst_sequences),
            ("where", "bad", "max_abs_diff", "first at", "token", "generation", "training"),
        ),
        section(
            "Mismatch by position in the response",
            map(_positions, positions),
            ("position", "compared", "mismatched", "share"),
        ),
    ]
    return Page(diff.verdict, TONES[diff.verdict], sections)


def _summary(diff: Diff) -> Iterator[Row]:
    yield "tokens", f"{diff.tokens.compared:,} compared, {diff.tokens.mismatched:,} mismatched"
    if diff.tokens.compared:
        yield "gen_kl_error", number(diff.metrics.gen_kl_error)
    if diff.first_bad_step is not None:
        yield "first bad step", str(diff.first_bad_step)
    if diff.folder:
        yield "folder", diff.folder
    yield from (("reason", reason) for reason in diff.reasons)
    yield from (("not covered", f"{name}: {why}") for name, why in diff.scope.not_covered.items())


def _cells(tokens: Tokens, metrics: Metrics) -> Row:
    values = [number(getattr(metrics, name), 6) if tokens.compared else "-" for name in METRICS]
    return f"{tokens.compared:,}", f"{tokens.mismatched:,}", *values


def _sequence(bad: BadSequence) -> Row:
    return (
        f"{bad.source}, {bad.place}",
        f"{bad.bad:,} of {bad.compared:,}",
        number(bad.max_abs_diff),
        str(bad.position),
        "-" if bad.token_id is None else str(bad.token_id),
        number(bad.generation_logprob, FLOAT32_DIGITS),
        number(bad.training_logprob, FLOAT32_DIGITS),
    )


def _positions(span: Positions) -> Row:
    label = str(span.first) if span.first == span.last else f"{span.first}-{span.last}"
    share = span.mismatched / span.compared
    return label, f"{span.compared:,}", f"{span.mismatched:,}", f"{share:.1%}"
