"""A map of the compared tokens, by sequence. However they are binned, one bad token shows."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from certify.report.evidence import Evidence
from certify.report.schema import Report
from certify.views import words
from certify.views.page import Grid

MAX_ROWS, MAX_COLUMNS = 80, 160
ROW_LABELS, COLUMN_LABELS = 14, 8
LEGEND = {
    "equal": "equal",
    "other": "only the logits, processing or another schedule differ",
    "some": "some differ",
    "all": "all differ",
}
Flags = NDArray[np.bool_]


def token_map(
    title: str, report: Report, evidence: Evidence, shown: Flags, bad: Flags, suspect: Flags
) -> Grid:
    """Of the tokens `shown`, `bad` flags those that differ, and `suspect` those that do in any way.

    Every row fills the width, since a suite's responses run from two tokens to thousands.
    """
    sequences = np.flatnonzero(counts := evidence.count(shown))
    lengths = counts[sequences]
    tall = -(-len(lengths) // MAX_ROWS)
    longest = np.maximum.reduceat(lengths, np.arange(0, len(lengths), tall))  # Of each row.
    widths = np.minimum(longest, MAX_COLUMNS)
    rows, columns = len(widths), int(widths.max())
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    index, row = np.arange(len(sequence)) - (lengths.cumsum() - lengths)[sequence], sequence // tall
    cell = row * columns + index * widths[row] // longest[row]
    compared, differing, suspected = (
        np.bincount(chosen, minlength=rows * columns).reshape(rows, columns)
        for chosen in (cell, cell[bad[shown]], cell[suspect[shown]])
    )
    cells = {
        "equal": (compared > 0) & (suspected == 0),
        "other": (suspected > 0) & (differing == 0),
        "some": (differing > 0) & (differing < compared),
        "all": (differing > 0) & (differing == compared),
    }
    least, most = int(lengths.min()), int(lengths.max())
    caption = (
        f"{len(lengths):,} sequences run down the page{f', {tall:,} to a row' * (tall > 1)}. Their "
        f"{f'{least:,} to ' * (least < most)}{most:,} compared tokens run across it."
    )
    return Grid(
        title,
        caption + " Each row is stretched to the full width." * bool(longest.min() < most),
        rows,
        columns,
        shades={name: "".join(_rectangles(it, columns / widths)) for name, it in cells.items()},
        legend={name: text for name, text in LEGEND.items() if cells[name].any()},
        row_labels=dict(_row_labels(report, evidence.scenario[sequences][::tall])),
        column_labels={
            c: f"{c / columns:.0%}" if longest.min() < most else f"{-(-c * most // columns):,}"
            for c in range(0, columns, -(-columns // COLUMN_LABELS))
        },
    )


def _rectangles(flags: Flags, scales: NDArray[np.float64]) -> Iterator[str]:
    for y, (row, scale) in enumerate(zip(flags.tolist(), scales, strict=True)):
        x = 0
        for filled, run in groupby(row):
            start, x = x, x + len(list(run))
            if filled:
                yield f"M{start * scale:.4g} {y}H{x * scale:.4g}v1H{start * scale:.4g}z"


def _row_labels(report: Report, scenarios: NDArray[np.int64]) -> Iterator[tuple[int, str]]:
    """The row where each scenario starts, as far as there is room."""
    last, room = None, 0.0
    for row, index in enumerate(scenarios.tolist()):
        if index != last and row >= room:
            scenario = report.scenarios[index]
            yield row, words.scenario_name(scenario.name, scenario.step)
            room = row + len(scenarios) / ROW_LABELS
        last = index
