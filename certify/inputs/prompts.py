"""Prompts from a file, in the forms that data sets come in."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from certify.core.errors import UsageError
from certify.core.jsontext import json_values
from certify.core.textfile import MIB, read_text
from certify.inputs.builtin import QUESTIONS
from certify.inputs.records import DELIMITERS, FIELDS, field_name, to_prompt
from certify.protocol import Prompt

__all__ = ["load_prompts"]

MAX_BYTES = 256 * MIB

_TEXT = (".txt", ".text", "")
_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = (".csv", ".tsv")
_PARQUET = (".parquet", ".pq")
_RECORD = re.compile(r"""[\[\s]*\{\s*["'][^"'\n]*["']\s*:""")
_WRAPPERS = ("prompts", "questions", "data", "rows", "examples")

# Each record comes with its place in the file, for error messages.
Records = Iterator[tuple[str, Any]]


def load_prompts(path: str | None) -> list[Prompt]:
    """Every prompt of a file, in order. None gives the built-in ones."""
    if path is None:
        return [[{"role": "user", "content": question}] for question in QUESTIONS]
    file = Path(os.path.expanduser(path))
    prompts = [to_prompt(record, place) for place, record in _records(file)]
    if not prompts:
        raise UsageError(
            f"{file} holds no prompts. Add some, or set prompts=null for built-in ones."
        )
    return prompts


def _records(path: Path) -> Records:
    suffix = path.suffix.lower()
    if suffix in _PARQUET:
        from certify.inputs.parquet import parquet_records  # pyarrow is slow to import.

        return parquet_records(path, MAX_BYTES)
    if suffix not in (*_TEXT, *_JSON, *_DELIMITED):
        raise UsageError(
            f"{path}: prompts are not read from {suffix} files. "
            "Use .txt, .csv, .tsv, .json, .jsonl or .parquet."
        )
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        return iter(())
    if suffix in _JSON or (suffix in _TEXT and _is_json(text.lstrip())):
        return _json_records(text, path)
    if suffix in _DELIMITED or _is_header(text.lstrip().partition("\n")[0]):
        from certify.inputs.delimited import delimited_records  # So is pandas.

        return delimited_records(text, path)
    return _lines(text, path)


def _is_json(text: str) -> bool:
    """Whether a text file or a pipe is really JSON, which must not be taken for prompts."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return bool(_RECORD.match(text))  # A damaged one.
    if isinstance(value, dict | list) and not text[end:].partition("\n")[0].strip(", \t"):
        return True
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(field_name(key) in FIELDS for key in first)


def _is_header(line: str) -> bool:
    """Spreadsheets save tables as .txt too."""
    names = [field_name(cell.strip('" ')) for cell in re.split(f"[{DELIMITERS}]", line)]
    return not set(names).isdisjoint(FIELDS) and all(re.fullmatch(r"\w*", it) for it in names)


def _lines(text: str, path: Path) -> Records:
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        place = f"{path}, line {number}"
        if _RECORD.match(line) and line.rstrip(",").endswith(("}", "]")):
            raise UsageError(
                f"{place} is a JSON record, in a file that starts as plain text. Remove the lines "
                'that are not records, or write each prompt as {"prompt": "..."}.'
            )
        if line:
            yield place, line


def _json_records(text: str, path: Path) -> Records:
    values = list(json_values(text, path))
    if len(values) == 1 and (items := _items(values[0][1])) is not None:
        return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))
    return ((f"{path}, line {line}", value) for line, value in values)


def _items(document: Any) -> list[Any] | None:
    """The records of a JSON document, or None if it is a single record."""
    if isinstance(document, dict):
        fields = {field_name(key): value for key, value in document.items()}
        if fields.keys() & FIELDS:
            return None
        document = next((fields[name] for name in _WRAPPERS if name in fields), None)
    if not isinstance(document, list):
        return None
    return None if document and _is_token_or_turn(document[0]) else document


def _is_token_or_turn(item: Any) -> bool:
    if not isinstance(item, dict):
        return isinstance(item, int)
    names = set(map(field_name, item))
    return bool(names & {"role", "from"}) and names.isdisjoint(FIELDS)
