"""The figures of a page. Each has a bounded size, however many tokens there are."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from certify.commands.compare.history import History
from certify.commands.compare.movement import Movement
from certify.comparison.bits import Comparison, finite_or_none
from certify.comparison.metrics import finite_ulps
from certify.report.evidence import Evidence
from certify.report.schema import Report
from certify.signing.authenticate import SignedRun
from certify.views import words
from certify.views.divergence import divergence_figures
from certify.views.page import Bar, Bars, Grid
from certify.views.token_map import token_map

MAX_BARS = 60
MAX_LABELS = 9


def run_figures(report: Report, evidence: Evidence) -> list[Bars | Grid]:
    if not evidence.mask.any():
        return list(divergence_figures(report.divergence))
    ulps = finite_ulps(evidence.generation_logprobs, evidence.training_logprobs)[evidence.mask]
    return [
        *divergence_figures(report.divergence),
        _mismatches("Compared tokens", report, evidence),
        _histogram("between the sides' logprobs", ulps),
        _kl_by_step(evidence),
    ]


def history_figures(history: History, runs: Sequence[SignedRun]) -> list[Bars | Grid]:
    pairing = history.focus
    before, after = runs[pairing.before], runs[pairing.after]
    report, evidence = after.report, after.evidence
    figures: list[Bars | Grid] = [*divergence_figures(report.divergence)]
    if pairing.tokens is not None:
        movement = Movement(before, after)
        shared, moved = np.zeros((2, len(evidence.mask)), bool)
        shared[movement.new], moved[movement.new] = True, movement.moved
        title = "Bits that moved between the runs"
        figures.append(token_map(title, report, evidence, shared, moved, moved))
        figures.append(_histogram("between the runs' logprobs", movement.ulps()))
    kl = {
        n: run.metrics.gen_kl_error for n, run in enumerate(history.runs, 1) if run.tokens.compared
    }
    figures.append(_kl_bars("KL by run", "run", kl))
    if report.tokens.differ:
        figures.append(_mismatches("Mismatches in the later run", report, evidence))
    if evidence.step.any():
        figures.append(_kl_by_step(evidence, "KL by step, in the later run"))
    return figures


def _mismatches(title: str, report: Report, evidence: Evidence) -> Grid:
    comparison = Comparison(evidence)
    bad = comparison.flags["mismatched"] | comparison.flags["non_finite"]
    return token_map(title, report, evidence, evidence.mask, bad, comparison.bad)


def _histogram(between: str, ulps: NDArray[np.int64]) -> Bars:
    """`ulps` is -1 where a value is not finite. Bin b holds 2^(b-1) up to 2^b - 1."""
    counts = np.bincount(np.frexp(ulps[ulps >= 0])[1], minlength=MAX_LABELS).tolist()
    non_finite = int((ulps < 0).sum())
    tallest = max(*counts, non_finite, 1)

    def bar(label: str, count: int, hint: str) -> Bar:
        value = f"{count:,}" if count and (count == tallest or len(counts) <= 12) else ""
        height = float(np.log1p(count) / np.log1p(tallest))
        return Bar(label, height, value, "good" if hint == "0 ULP" else "bad", f"{hint}: {count:,}")

    def bars() -> Iterator[Bar]:
        every = -(-len(counts) // MAX_LABELS)
        yield bar("0", counts[0], "0 ULP")
        for index, count in enumerate(counts[1:], 1):
            low = 2 ** (index - 1)
            label = "" if index % every else _rounded(low)
            yield bar(label, count, f"{low:,} to {2 * low - 1:,} ULP")
        if non_finite:
            yield bar("∞", non_finite, "not finite")

    return Bars("ULP histogram", f"Tokens by float32 steps {between}. Log scales.", list(bars()))


def _rounded(power: int) -> str:
    unit = (power.bit_length() - 1) // 10
    return f"{power >> 10 * unit}{['', 'K', 'M', 'G'][unit]}"


def _kl_by_step(evidence: Evidence, title: str = "KL by step") -> Bars:
    mask = evidence.mask
    of_token = evidence.spread(evidence.step)[mask]
    steps, index = np.unique(of_token, return_inverse=True)
    with np.errstate(all="ignore"):
        d = evidence.training_logprobs[mask].astype(np.float64) - evidence.generation_logprobs[mask]
        means = np.bincount(index, np.expm1(d) - d) / np.bincount(index)
    return _kl_bars(
        title, "step", dict(zip(steps.tolist(), map(finite_or_none, means), strict=True))
    )


def _kl_bars(title: str, unit: str, values: Mapping[int, float | None]) -> Bars:
    """Neighbours that share a bar show the largest of them."""
    keys = list(values)
    size = max(-(-len(keys) // MAX_BARS), 1)
    groups = [keys[start : start + size] for start in range(0, len(keys), size)]
    sizes = {key: np.inf if value is None else value for key, value in values.items()}
    worst = [max(group, key=sizes.__getitem__) for group in groups]
    tallest = max(filter(None, values.values()), default=0)
    peak = max(worst, key=sizes.__getitem__, default=None)
    every = -(-len(groups) // MAX_LABELS)
    bars = [
        Bar(
            label="" if index % every else str(group[0]),
            height=min(sizes[key] / (tallest or 1), 1),
            value=words.number(values[key]) if key == peak or len(groups) <= 6 else "",
            tone="bad" if sizes[key] else "good",
            hint=f"{unit} {key}: {words.number(values[key])}",
        )
        for index, (group, key) in enumerate(zip(groups, worst, strict=True))
    ]
    shared = f", the largest of every {size:,}" * (size > 1)
    return Bars(
        title, f"gen_kl_error of each {unit}{shared}. Zero does not prove equal bits.", bars
    )
