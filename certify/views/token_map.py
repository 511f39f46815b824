"""A map of tokens by sequence and position. However they are binned, one bad token shows."""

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
LEGEND = {"context": "not compared", "equal": "equal", "some": "some differ", "all": "all differ"}


def token_map(
    title: str, report: Report, evidence: Evidence, shown: NDArray[np.bool_], bad: NDArray[np.bool_]
) -> Grid:
    """`shown` flags the tokens that were compared, and `bad` those that differ."""
    lengths = np.diff(evidence.offsets)
    longest = int(lengths.max())
    tall, wide = -(-len(lengths) // MAX_ROWS), -(-longest // MAX_COLUMNS)
    rows, columns = -(-len(lengths) // tall), -(-longest // wide)
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    position = np.arange(len(sequence)) - evidence.offsets[sequence]
    cell = sequence // tall * columns + position // wide
    tokens, compared, differing = (
        np.bincount(chosen, minlength=rows * columns).reshape(rows, columns)
        for chosen in (cell, cell[shown], cell[bad])
    )
    cells = {
        "context": (tokens > 0) & (compared == 0),
        "equal": (compared > 0) & (differing == 0),
        "some": (differing > 0) & (differing < compared),
        "all": (differing > 0) & (differing == compared),
    }
    size = f"{tall:,} × {wide:,} tokens" if tall * wide > 1 else "one token"
    caption = (
        f"{bad.sum():,} of {shown.sum():,} tokens differ. {len(lengths):,} sequences run down the "
        f"page, and positions across it. A cell is {size}."
    )
    return Grid(
        title,
        caption,
        rows,
        columns,
        shades={name: "".join(_rectangles(flags)) for name, flags in cells.items()},
        legend={name: text for name, text in LEGEND.items() if cells[name].any()},
        row_labels=dict(_row_labels(report, evidence, tall, rows)),
        column_labels={c: f"{c * wide:,}" for c in range(0, columns, -(-columns // COLUMN_LABELS))},
    )


def _rectangles(flags: NDArray[np.bool_]) -> Iterator[str]:
    for y, row in enumerate(flags.tolist()):
        x = 0
        for filled, run in groupby(row):
            width = len(list(run))
            if filled:
                yield f"M{x} {y}h{width}v1h-{width}z"
            x += width


def _row_labels(
    report: Report, evidence: Evidence, tall: int, rows: int
) -> Iterator[tuple[int, str]]:
    """The row where each scenario starts, as far as there is room."""
    last, room = None, 0.0
    for row, index in enumerate(evidence.scenario[::tall].tolist()):
        if index != last and row >= room:
            scenario = report.scenarios[index]
            yield row, words.scenario_name(scenario.name, scenario.step)
            room = row + rows / ROW_LABELS
        last = index
