"""A page as Markdown, for a job's summary or a comment on a pull request."""

import re
from collections.abc import Iterator

from certify.core.wording import printable
from certify.views.page import Page, Row, Section

MARKS = {"good": "&#x2705;", "warning": "&#x26A0;", "bad": "&#x274C;", "unknown": "&#x2754;"}
MAX_CELL = 1000
# Text in which no dialect finds markup, a link, a mention or an emoji.
PLAIN = re.compile(r"(?!.*www\.)(?:[a-z0-9 ,.;()'=+/-]|:(?= )|(?<=[a-z0-9])_(?=[a-z0-9]))*", re.I)


def markdown(page: Page) -> str:
    summary, *others = page.sections
    subject = f": {_text(page.subject)}" if page.subject else ""
    commit = f" at {_text(page.commit)}" if page.commit else ""
    blocks = [f"## {MARKS[page.tone]} {_text(page.headline)}{subject}{commit}", _table(summary)]
    for section in others:
        if section.rows:
            blocks += _section(section)
    return "\n\n".join(filter(None, [*blocks, page.note])) + "\n"


def _section(section: Section) -> Iterator[str]:
    """Titles, like the note, are the project's own words."""
    if section.detail:
        yield from (f"<details><summary>{section.title}</summary>", _table(section), "</details>")
    else:
        yield from (f"### {section.title}", _table(section))


def _table(section: Section) -> str:
    def line(row: Row) -> str:
        return f"| {' | '.join(map(_text, row))} |"

    columns = section.columns or ("", "")
    return "\n".join([line(columns), "|---" * len(columns) + "|", *map(line, section.rows)])


def _text(text: str) -> str:
    """Backslashes do not stop mentions and bare links. A code span does."""
    text = printable(text[:MAX_CELL]) + "..." * (len(text) > MAX_CELL)
    if PLAIN.fullmatch(text):
        return text
    return "`" + text.replace("`", r"\x60").replace("|", r"\x7c") + "`"
