"""A page as text: panels on a terminal, plain lines in a log."""

from rich.console import Console, Group
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from certify.core.wording import printable
from certify.views.page import Page, Section

COLOURS = {"good": "green", "warning": "yellow", "bad": "red", "unknown": "magenta"}
PROSE = 30  # The least width in which a sentence reads well.


def print_page(page: Page, console: Console) -> None:
    summary, *others = page.sections
    _print_section(console, page.headline, summary, COLOURS[page.tone])
    for section in others:
        if section.rows:
            _print_section(console, section.title, section, "none")
    if page.note:
        console.print(Text(printable(page.note)), soft_wrap=True)


def _print_section(console: Console, title: str, section: Section, colour: str) -> None:
    """`Text` is never read as markup."""
    title = printable(title)
    rows = [list(map(printable, row)) for row in section.rows]
    columns = list(map(printable, section.columns))
    if not console.is_terminal:
        lines = _aligned([columns, *rows]) if columns else map(": ".join, rows)
        console.print(Text("\n  ".join([title, *lines])), soft_wrap=True)
        return
    notes = []
    if section.remarks and _crowded([columns, *rows], console.width):
        notes = _footnotes(columns[0], rows)
        columns, rows = columns[:-1], [row[:-1] for row in rows]
    grid = Table(box=None, show_header=bool(columns), pad_edge=False, header_style="dim")
    for name, style in [(name, "") for name in columns] or [("", "dim"), ("", "")]:
        grid.add_column(Text(name), style=style, overflow="fold")
    styles = {text: COLOURS[tone] for text, tone in section.tones.items()}
    for row in rows:
        grid.add_row(*(Text(cell, styles.get(cell, "")) for cell in row))
    heading = Text(title, style="bold")
    body = Group(grid, *map(Text, notes))
    console.print(Panel(body, title=heading, title_align="left", border_style=colour, expand=False))


def _crowded(rows: list[list[str]], width: int) -> bool:
    """Whether the other columns leave the last one no room."""
    *others, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    return min(last, PROSE) > width - sum(others) - 2 * len(others) - 4


def _footnotes(label: str, rows: list[list[str]]) -> list[str]:
    """The last column, to go under the table. Rows that say the same share a note."""
    owners: dict[str, list[str]] = {}
    for row in rows:
        owners.setdefault(row[-1], []).append(row[0])
    return ["", *(f"{label} {', '.join(names)}: {text}" for text, names in owners.items() if text)]


def _aligned(rows: list[list[str]], widest: int = 48) -> list[str]:
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
