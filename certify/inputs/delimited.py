"""Records from CSV and its kin, as spreadsheets export them."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from certify.core.errors import UsageError
from certify.inputs.records import (
    CHAT_FIELDS,
    DELIMITERS,
    FIELDS,
    TOKEN_FIELDS,
    field_name,
    no_field_error,
)

MAX_TITLE_ROWS = 20
SPARE_COLUMNS = 16  # Right of the header's. A comma that lacks quotes pushes text into them.
CHAT = re.compile(r"""\[\s*\{\s*["'][\w ]+["']\s*:|\{\s*["'](role|from|content)["']""", re.I)
NUMBERS = re.compile(r"\[[-0-9.,\s]*\]")


def delimited_records(text: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row under the header, which is the first row that names a prompt field."""
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _find_header(lines, path)
    columns = {i: field_name(name) for i, name in enumerate(header) if field_name(name) in FIELDS}
    if len(set(columns.values())) < len(columns):
        raise UsageError(f"{path}, line {start}: two prompt columns share a name. Keep one.")
    if len(header) == 1:
        delimiter = "\0"  # No text holds it, so a lone column keeps its commas and semicolons.
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # pandas is bound by it.
    for number, cells in _rows(path, lines, start, delimiter, len(header) + SPARE_COLUMNS):
        place = f"{path}, line {number}"
        if not any(cells) or cells == header:
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"{place}: the row has {len(cells)} cells or more, and the header {len(header)}. "
                f"Put quotes around text that contains {delimiter!r}."
            )
        cells += [""] * (len(header) - len(cells))
        yield place, {name: _cell(cells[i], name, place) for i, name in columns.items()}


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str, width: int, chunk: int = 4096
) -> Iterator[tuple[int, list[str]]]:
    """Each row from `start` on, as text, and its line."""
    # Three empty rows give pandas the width, and are all that it reads before the first chunk.
    source = io.StringIO((delimiter * (width - 1) + "\n") * 3 + "".join(lines[start:]))
    done = start - 3
    try:
        for table in pd.read_csv(
            source,
            sep=delimiter,
            engine="python",  # The others drop the quotes of `"Stop" she said` in silence.
            header=None,
            usecols=range(width),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            chunksize=chunk,
        ):
            for row in table.to_numpy().tolist():
                cells = [cell for cell in row if isinstance(cell, str)]
                yield done + 1, [cell.strip() for cell in cells]
                done += 1 + "".join(cells).count("\n")
    except (pd.errors.ParserError, csv.Error) as error:
        if chunk > 1:  # pandas does not say which row, so read this chunk in smaller ones.
            yield from _rows(path, lines, max(done, start), delimiter, width, chunk // 16)
        raise UsageError(
            f"{path}, line {done + 1}: invalid CSV: {error}. "
            "Close every quote, and double those inside a cell."
        ) from None


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the header's cells."""
    filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip(DELIMITERS + ' "\n'))
    top = list(islice(filled, MAX_TITLE_ROWS + 1))
    for number, line in top:
        splits = [(delimiter, _split(line, delimiter)) for delimiter in DELIMITERS]
        named = [(d, cells) for d, cells in splits if set(map(field_name, cells)) & set(FIELDS)]
        if named:
            return number, *max(named, key=lambda split: len(split[1]))
    number, line = top[0] if top else (1, "")
    widest = max((_split(line, delimiter) for delimiter in DELIMITERS), key=len)
    raise no_field_error(f"{path}, line {number}", widest)


def _split(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _cell(text: str, name: str, place: str) -> Any:
    """A cell holds a list as JSON. Token ids may also be bare, between spaces or commas."""
    if (name in TOKEN_FIELDS and re.fullmatch(r"\[?[0-9,\s]+\]?", text)) or NUMBERS.fullmatch(text):
        if "..." in text:
            raise UsageError(f"{place}: {name} is a list that was cut short. Write it as JSON.")
        # What is not a whole number stays text, to be refused by name.
        items = re.findall(r"[-0-9.]+", text)
        return [int(item[:20]) if item.isdecimal() else item for item in items]
    is_chat = CHAT.match(text)
    if is_chat or name in (*TOKEN_FIELDS, *CHAT_FIELDS):
        # pandas writes Python's notation, and for arrays, line breaks in place of commas.
        for parse, source in (json.loads, text), (ast.literal_eval, text.replace("}\n {", "}, {")):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(source)))
    if is_chat:
        raise UsageError(f"{place}: {name} starts as a chat, but is not whole. Write it as JSON.")
    return text
