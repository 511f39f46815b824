"""NeMo RL's train_data_step{N}.jsonl: one sample a line."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator
from io import BufferedReader
from typing import Any

import numpy as np

from certify.core.errors import UsageError
from certify.core.textfile import stream_lines
from certify.core.wording import shown
from certify.dumps.batch import BATCH_TOKENS, UNKNOWN_TOKEN, Batch, Sample, from_flat
from certify.dumps.contexts import CONTEXTS, first_difference
from certify.dumps.lines import MAX_LINE, json_object
from certify.dumps.remarks import Remark, masked_out

MASK, GENERATION, TRAINING = "token_loss_mask", "generation_logprobs", "prev_logprobs"
# In the order of `Sample`: each key's type code, and what fills it where it is absent.
COLUMNS = {
    "token_ids": ("q", UNKNOWN_TOKEN),
    MASK: ("d", 0),
    GENERATION: ("d", 0),
    TRAINING: ("d", 0),
}


def read_nemo(file: BufferedReader, source: str, step: int) -> Iterator[Batch]:
    pending = _Pending()
    for number, line in stream_lines(file, MAX_LINE):
        try:
            pending.add(number, json_object(line))
        except UsageError as error:
            raise UsageError(f"{source}, line {number}: {error}") from None
        if len(pending.columns[MASK]) + len(pending.lines) >= BATCH_TOKENS:
            yield pending.batch(source, step)
            pending = _Pending()
    if pending.lines:
        yield pending.batch(source, step)


class _Pending:
    """The lines of one batch. NumPy's cost for each call would dominate if lines were short."""

    def __init__(self) -> None:
        self.columns: dict[str, array[Any]] = {k: array(code) for k, (code, _) in COLUMNS.items()}
        self.lines: list[int] = []
        self.lengths: list[int] = []
        self.remarks: Counter[Remark] = Counter()
        self.other_tokens = ""

    def add(self, number: int, record: dict[str, Any]) -> None:
        rows = _rows(record)
        length = _number(record, "input_lengths", len(rows[MASK]))
        if length != int(length) or length > len(rows[MASK]) or any(rows[MASK][int(length) :]):
            raise UsageError(
                f"input_lengths is {length}, which does not fit {MASK}. Check what wrote the file."
            )
        length = int(length)
        if difference := first_difference(*map(record.get, CONTEXTS)):
            self.remarks[Remark.OTHER_TOKENS] += 1
            self.other_tokens = self.other_tokens or f"line {number}, {difference}"
        if not _number(record, "sample_loss_mask", 1):
            self.remarks[Remark.EXCLUDED] += 1
            self.remarks[Remark.EXCLUDED_UNEQUAL] += _unequal(rows)
            length = 0
        for key, (_, filler) in COLUMNS.items():
            self._extend(key, rows[key][:length] if key in rows else [filler] * length)
        self.lines.append(number)
        self.lengths.append(length)

    def batch(self, source: str, step: int) -> Batch:
        flat = Sample(*map(np.asarray, self.columns.values()))
        batch = from_flat(source, step, "line", self.lines, self.lengths, flat)
        batch.remarks.update(self.remarks + masked_out(batch.evidence))
        if self.other_tokens:
            batch.examples[Remark.OTHER_TOKENS] = f"{source}, {self.other_tokens}"
        return batch

    def _extend(self, key: str, values: list[Any]) -> None:
        try:
            self.columns[key].fromlist(values)
        except (TypeError, OverflowError):
            for value in values:
                try:
                    self.columns[key].append(_as_meant(key, value))
                except (TypeError, OverflowError):
                    kind = "token ids" if key == "token_ids" else "numbers"
                    raise UsageError(f"{key} holds {shown(value)}. It must hold {kind}.") from None


def _unequal(rows: dict[str, list[Any]]) -> bool:
    """Whether both sides were recorded, and differ. Without a mask, wherever both have a value."""
    sides = list(zip(rows[MASK], rows.get(GENERATION, ()), rows.get(TRAINING, ()), strict=False))
    pairs = [(g, t) for m, g, t in sides if m] or [(g, t) for _, g, t in sides if g and t]
    recorded = any(g != 0 for g, _ in pairs) and any(t != 0 for _, _, t in sides)
    return recorded and any(g != t for g, t in pairs)


def _as_meant(key: str, value: Any) -> Any:
    """Strict JSON has null for a value that is not finite, and pandas writes 7 as 7.0."""
    if key == "token_ids" and isinstance(value, float) and value.is_integer():
        return int(value)
    return math.nan if value is None else value


def _rows(record: dict[str, Any]) -> dict[str, list[Any]]:
    rows = {key: record[key] for key in COLUMNS if record.get(key) is not None}
    if MASK not in rows:
        raise UsageError(
            f"there is no {MASK}, only {shown(list(record))}. "
            "Name the train_data_step*.jsonl files of a GRPO run, or pass --columns."
        )
    for key, row in rows.items():
        if not isinstance(row, list):
            raise UsageError(f"{key} is {shown(row)}. It must be a list.")
        if len(row) == 1 and isinstance(row[0], list):
            rows[key] = row[0]
    if len(set(map(len, rows.values()))) > 1:
        lengths = ", ".join(f"{key} has {len(row)}" for key, row in rows.items())
        raise UsageError(f"{lengths} values. Each must have one for every token.")
    return rows


def _number(record: dict[str, Any], key: str, default: int) -> Any:
    value = record.get(key, default)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise UsageError(f"{key} is {shown(value)}. It must be one number, from 0 up.")
    return value
