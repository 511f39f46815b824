"""The page of `sweep`: one table, with a row for each cell."""

import io
import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from certify.commands.sweep.folder import TABLE
from certify.commands.sweep.result import Cell, Sweep
from certify.core.wording import ranges
from certify.report.schema import Report
from certify.signing.files import write_whole
from certify.views import words
from certify.views.findings import count_rows, lead_rows
from certify.views.html import html
from certify.views.markdown import markdown
from certify.views.page import Case, Page, Row, Tone, section
from certify.views.run import ran_rows, subject
from certify.views.tables import record_table, write_csv

REFUSED, NOT_RUN = "REFUSED", "NOT RUN"
TONES: dict[str, Tone] = {REFUSED: "warning", NOT_RUN: "unknown"}
TONES |= {str(verdict): tone for verdict, tone in words.TONES.items()}


def sweep_page(sweep: Sweep) -> Page:
    cells = sweep.cells
    reports = {n: cell.report for n, cell in enumerate(cells, 1) if cell.report}
    columns = "cell", *cells[0].point.labels, "verdict", "mismatched", "bits", "why"
    table = section("Cells", (_row(*it) for it in enumerate(cells, 1)), columns)
    sections = [
        section("Summary", _summary(sweep, reports)),
        replace(table, remarks=True, tones=TONES),
        section("What ran", _merged({n: list(ran_rows(it)) for n, it in reports.items()})),
    ]
    commits = (words.short_commit(it.provenance.source) for it in reports.values())
    return Page(
        _headline(sweep),
        TONES[_headline(sweep)] if sweep.exit_code != 2 else "warning",
        sections,
        ", ".join(dict.fromkeys(map(subject, reports.values()))),
        list(map(_case, cells)),
        records=list(_records(cells)),
        commit=", ".join(filter(None, dict.fromkeys(commits))),
    )


def save_tables(sweep: Sweep) -> None:
    page, csv = sweep_page(sweep), io.StringIO()
    write_csv([record_table(page.records)], csv)
    document = json.dumps(sweep.document(), indent=2) + "\n"
    texts = {"html": html(page), "md": markdown(page), "csv": csv.getvalue(), "json": document}
    for suffix, text in texts.items():
        write_whole(sweep.folder / f"{TABLE}.{suffix}", text.encode(), mode=0o666, replace=True)


def _headline(sweep: Sweep) -> str:
    """CERTIFIED only if every cell is."""
    states = set(map(_state, sweep.cells))
    if sweep.exit_code == 2:
        return REFUSED if states == {REFUSED} else "SOME REFUSED"
    passed = "CERTIFIED" if states == {"CERTIFIED"} else "WITHIN_TOLERANCE"
    return {0: passed, 1: "FAILED", 3: "INCONCLUSIVE"}[sweep.exit_code]


def _state(cell: Cell) -> str:
    return cell.verdict or (REFUSED if cell.exit == 2 else NOT_RUN)


def _summary(sweep: Sweep, reports: dict[int, Report]) -> Iterator[Row]:
    cells = dict(enumerate(sweep.cells, 1))
    states = Counter(_state(cell).lower().replace("_", " ") for cell in sweep.cells)
    yield "cells", words.listing(f"{count} {state}" for state, count in states.items())
    for letter, count in Counter(cell.bits for cell in sweep.cells if cell.bits).items():
        if count > 1:
            yield "same bits", f"{letter}: {_cells({n for n in cells if cells[n].bits == letter})}"
    for pair in sweep.alike:
        yield "same bits", f"{' and '.join(pair)}, on the tokens that both have"
    leads = {n: list(lead_rows(report)) for n, report in reports.items()}
    yield from (row for row in _merged(leads) if row[0] in ("kernel", "fix"))
    if reused := {n for n, cell in cells.items() if cell.reused}:
        yield "reused", f"{_cells(reused)}, from an earlier sweep of the same settings and code"
    if NOT_RUN in map(_state, sweep.cells) or sweep.interrupted:
        yield "to resume", f"repeat the command with --out {shlex.quote(str(sweep.folder))}"
    yield "folder", str(sweep.folder)


def _merged(rows: dict[int, list[Row]]) -> Iterator[Row]:
    """Each row once, with its cells unless all that ran have it."""
    owners: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for number, own in rows.items():
        for label, text in own:
            owners[label][text].add(number)
    for label, texts in owners.items():
        for text, numbers in texts.items():
            yield label, text if len(numbers) == len(rows) else f"{text} ({_cells(numbers)})"


def _cells(numbers: set[int]) -> str:
    return f"cell{'s' * (len(numbers) > 1)} {ranges(numbers)}"


def _row(number: int, cell: Cell) -> Row:
    tokens = cell.report and cell.report.tokens
    count = f"{tokens.mismatched:,} of {tokens.compared:,}" if tokens else ""
    labels = cell.point.labels.values()
    return str(number), *labels, _state(cell), count, cell.bits or "", _why(cell)


def _why(cell: Cell) -> str:
    if cell.report is None:
        return " ".join((cell.error or "").split())
    if divergence := cell.report.divergence:
        return ", ".join(filter(None, [words.operator_place(divergence), divergence.trigger]))
    rows = list(count_rows(cell.report))
    # The table has the logprobs' count, but not that of a difference which moved none of them.
    unseen = cell.report.tokens.differ and not cell.report.tokens.mismatched
    return "; ".join(text for label, text in rows if label != "tokens" or unseen)


def _case(cell: Cell) -> Case:
    name = " ".join(map("=".join, cell.point.labels.items()))
    message = ": ".join(filter(None, [_state(cell), _why(cell)]))
    return Case(name, "error" if cell.exit > 1 else "failure" if cell.exit else "passed", message)


def _records(cells: Sequence[Cell]) -> Iterator[Sequence[object]]:
    for number, cell in enumerate(cells, 1):
        report = cell.report
        found = {
            "verdict": _state(cell),
            "exit": cell.exit,
            "compared": report and report.tokens.compared,
            "mismatched": report and report.tokens.mismatched,
            "max_ulp": report and report.metrics.max_ulp,
            "gen_kl_error": report and report.metrics.gen_kl_error,
            "bits": cell.bits,
            "bits_digest": report and report.bits_digest,
            "why": _why(cell),
            "not_covered": report and "; ".join(report.scope.not_covered),
            "folder": cell.folder and str(cell.folder),
        }
        if number == 1:
            yield "cell", *cell.point.labels, *found
        yield number, *cell.point.labels.values(), *found.values()
