"""A page as text: panels on a terminal, plain lines in a log."""

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from certify.core.wording import printable
from certify.views.page import Page, Section

COLOURS = {"good": "green", "warning": "yellow", "bad": "red", "unknown": "magenta"}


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
    grid = Table(box=None, show_header=bool(columns), pad_edge=False, header_style="dim")
    for name, style in [(name, "") for name in columns] or [("", "dim"), ("", "")]:
        grid.add_column(Text(name), style=style, overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    heading = Text(title, style="bold")
    console.print(Panel(grid, title=heading, title_align="left", border_style=colour, expand=False))


def _aligned(rows: list[list[str]], widest: int = 48) -> list[str]:
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
