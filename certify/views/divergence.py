"""Where the two sides part, in words and as a path through the layers."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from certify.report.divergence import REPRODUCE, Divergence
from certify.report.schema import Report
from certify.views import words
from certify.views.findings import count_rows, lead_rows
from certify.views.page import Bar, Bars, Page, Row, section

MAX_LABELS = 12
MAX_LAYERS = 256


def explain_page(report: Report, folder: Path, recalled: str | None) -> Page:
    rows = [*lead_rows(report), *divergence_rows(report.divergence, folder)]
    if report.divergence is None:
        why = report.scope.not_covered.get("explain", "no bits differ between the sides")
        rows += [("not traced", why), *count_rows(report)]
    if recalled:
        rows.append(("reproduced", recalled))
    summary = section("Summary", [*rows, ("folder", str(folder))])
    return Page(report.verdict, words.TONES[report.verdict], [summary])


def divergence_rows(divergence: Divergence | None, folder: Path) -> Iterator[Row]:
    """What `lead_rows` leaves out."""
    if divergence is None:
        return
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
    if divergence.trigger and divergence.inconsistent is not None:
        yield "sides", words.inconsistent(divergence)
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
    start = f"The first to differ are those of {words.operator_place(divergence)}."
    caption = f"The share of the traced rows that differ after each layer. {start}"
    yield Bars("Path through the layers", caption, bars)
