"""Where the two sides part, in words and as a path through the layers."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from certify.report.divergence import REPRODUCE, Divergence
from certify.report.schema import Report
from certify.views import words
from certify.views.page import Bar, Bars, Page, Row, section

MAX_LABELS = 12
MAX_LAYERS = 256


def explain_page(report: Report, folder: Path, recalled: str | None) -> Page:
    rows = list(divergence_rows(report.divergence, folder))
    if not rows:
        why = report.scope.not_covered.get("explain", "no bits differ between the sides")
        rows = [("not traced", why), *(("reason", reason) for reason in report.reasons)]
    if recalled:
        rows.append(("reproduced", recalled))
    summary = section("Summary", [*rows, ("folder", str(folder))])
    return Page(report.verdict, words.TONES[report.verdict], [summary])


def operator_place(divergence: Divergence) -> str:
    layer = "" if divergence.layer is None else f" in layer {divergence.layer}"
    return divergence.operator + layer + (f" ({divergence.tensor})" if divergence.tensor else "")


def divergence_rows(divergence: Divergence | None, folder: Path) -> Iterator[Row]:
    if divergence is None:
        return
    yield "operator", operator_place(divergence)
    if divergence.fused:
        yield "seen as one", words.listing(divergence.fused)
    for path in dict.fromkeys(divergence.modules.values()):
        roles = [role for role, own in divergence.modules.items() if own == path]
        yield "module", path if len(roles) == 2 else f"{path} ({roles[0]})"
    if divergence.scenario is not None:
        row = f", request {divergence.request}, position {divergence.position}"
        yield "scenario", divergence.scenario + row * (divergence.request is not None)
    if compared := divergence.rows_compared:
        yield "rows", f"{divergence.rows_differing:,} of {compared:,} differ on equal inputs"
    if divergence.inconsistent is not None:
        sides = [f"{role} disagrees with itself" for role in divergence.inconsistent]
        yield "sides", "; ".join(sides) or "each is consistent alone"
    if divergence.trigger:
        yield "trigger", divergence.trigger
    yield from (("note", note) for note in divergence.notes)
    yield from (("inputs", f"{folder}/{file}") for file in divergence.inputs.values())
    if divergence.reproduce:  # Anyone may have written the report, so its own is never shown.
        yield "reproduce", REPRODUCE.replace("DIR", shlex.quote(str(folder)))


def divergence_figures(divergence: Divergence | None) -> Iterator[Bars]:
    if divergence is None or not (shares := divergence.spread[:MAX_LAYERS]):
        return
    every = -(-len(shares) // MAX_LABELS)
    bars = [
        Bar(
            label="" if layer % every else str(layer),
            height=min(max(share, 0), 1),
            value=f"{share:.0%}" if layer == divergence.layer or every == 1 else "",
            tone="bad" if share else "good",
            hint=f"after layer {layer}: {share:.2%} of the rows differ",
        )
        for layer, share in enumerate(shares)
    ]
    start = f"The first to differ are those of {operator_place(divergence)}."
    caption = f"The share of the traced rows that differ after each layer. {start}"
    yield Bars("Path through the layers", caption, bars)
