"""What a command has to say, before it has a format. All of its text is untrusted and unescaped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

Tone = Literal["good", "warning", "bad", "unknown"]
Row = tuple[str, ...]

MAX_ROWS = 200  # Of a section. The JSON has them all.


@dataclass(frozen=True)
class Section:
    """Rows of a label and a value, or with `columns`, a table."""

    title: str
    rows: Sequence[Row]
    columns: Row = ()
    detail: bool = False  # Folded away, where the format can do that.
    leads: bool = False  # In HTML, it stands before the figures.
    remarks: bool = False  # The last column has sentences, which a terminal may put underneath.
    tones: Mapping[str, Tone] = field(default_factory=dict)  # Of cells, by their text.


@dataclass(frozen=True)
class Case:
    """One JUnit test case."""

    name: str
    outcome: Literal["passed", "failure", "error", "skipped"]
    message: str = ""


@dataclass(frozen=True)
class Bar:
    label: str  # Under the bar. Empty where labels would crowd.
    height: float  # From 0 to 1.
    value: str  # Over the bar.
    tone: Tone
    hint: str


@dataclass(frozen=True)
class Bars:
    title: str
    caption: str
    bars: Sequence[Bar]
    wide: bool = False


@dataclass(frozen=True)
class Grid:
    """Cells of sequences by tokens, each with one of a few shades."""

    title: str
    caption: str
    rows: int
    columns: int
    shades: Mapping[str, str]  # A shade's name, and its cells as an SVG path.
    legend: Mapping[str, str]
    row_labels: Mapping[int, str]
    column_labels: Mapping[int, str]


@dataclass(frozen=True)
class Page:
    headline: str
    tone: Tone
    sections: Sequence[Section]  # The first is the summary, and stands under the headline.
    subject: str = ""
    cases: Sequence[Case] = ()
    note: str = ""
    figures: Sequence[Bars | Grid] = ()  # For HTML.
    records: Iterable[Sequence[object]] = ()  # For CSV: a header, then rows.
    table: Iterable[Any] = ()  # In place of them, a large one as chunks of pandas.DataFrame.
    commit: str = ""  # In the headline. It is no part of `subject`, which names JUnit's cases.


def section(title: str, rows: Iterable[Row], columns: Row = (), *, detail: bool = False) -> Section:
    """A section of at most `MAX_ROWS` rows, which says how many more there are."""
    remaining = iter(rows)
    kept = list(islice(remaining, MAX_ROWS))
    if more := sum(1 for _ in remaining):
        kept.append(("...", f"and {more:,} more: see --json", *[""] * (len(kept[0]) - 2)))
    return Section(title, kept, columns, detail)
