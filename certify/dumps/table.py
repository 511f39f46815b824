"""Any table of logprobs, in JSON Lines or Parquet, by the names of its columns."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BufferedReader
from typing import Any

import numpy as np

from certify.core.errors import UsageError
from certify.core.maps import find, leaves
from certify.core.textfile import stream_lines
from certify.core.wording import printable, shown, some, suggestion
from certify.dumps.batch import BATCH_TOKENS, UNKNOWN_TOKEN, Batch, Sample, from_flat
from certify.dumps.lines import MAX_LINE, json_object
from certify.dumps.remarks import masked_out
from certify.dumps.vectors import require_equal_lengths

PARQUET = b"PAR1"
ABSENT = object()
Columns = dict[str, str]  # The names of generation, training and perhaps mask.
Rows = Iterator[tuple[int, dict[str, Any]]]


def parse_columns(text: str) -> Columns:
    pairs = [[word.strip() for word in part.split("=", 1)] for part in text.split(",")]
    columns = {pair[0]: pair[-1] for pair in pairs if len(pair) == 2 and pair[1]}
    if len(columns) < len(pairs) or columns.keys() - {"mask"} != {"generation", "training"}:
        raise UsageError(
            f"--columns {shown(text)} is not valid. "
            "Write generation=NAME,training=NAME, and perhaps ,mask=NAME."
        )
    if len(set(columns.values())) < len(columns):
        raise UsageError(f"--columns {shown(text)} names a column twice. Name one for each part.")
    return columns


def read_table(file: BufferedReader, source: str, step: int, columns: Columns) -> Iterator[Batch]:
    parquet = file.peek().startswith(PARQUET)
    unit, rows = ("row", _parquet(file, source, columns)) if parquet else ("line", _lines(file))
    pending = _Pending(columns)
    for number, record in rows:
        try:
            pending.add(number, record)
        except UsageError as error:
            raise UsageError(f"{source}, {unit} {number}: {error}") from None
        if len(pending.values["mask"]) + len(pending.places) >= BATCH_TOKENS:
            yield pending.batch(source, step, unit)
            pending = _Pending(columns)
    if pending.places:
        yield pending.batch(source, step, unit)


@dataclass
class _Pending:
    """A row of lists is a sequence. So is a run of rows that hold one token each."""

    columns: Columns
    values: dict[str, "array[float]"] = field(
        default_factory=lambda: {part: array("d") for part in ("mask", "generation", "training")}
    )
    places: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    tokens: bool = False  # Whether the last row held one token.

    def add(self, number: int, record: dict[str, Any]) -> None:
        cells = {name: _cell(record, name) for name in self.columns.values()}
        lists = {name: cell for name, cell in cells.items() if isinstance(cell, list)}
        if len(set(map(len, lists.values()))) > 1:
            require_equal_lengths("the columns differ", lists)
        length = len(next(iter(lists.values()), [0]))
        for part, values in self.values.items():
            name = self.columns.get(part)
            cell = 1 if name is None else cells[name]
            if lists and part != "mask" and name not in lists:
                if cell is not None:
                    raise UsageError(f"{name} is {shown(cell)}. It must be a list, as others are.")
                cell = 0  # A side that was not recorded.
            _extend(values, cell if isinstance(cell, list) else [cell] * length, name)
        if self.tokens and not lists:
            self.lengths[-1] += 1
        else:
            self.places.append(number)
            self.lengths.append(length)
        self.tokens = not lists

    def batch(self, source: str, step: int, unit: str) -> Batch:
        ids = np.full(len(self.values["mask"]), UNKNOWN_TOKEN)
        flat = Sample(ids, *map(np.asarray, self.values.values()))
        batch = from_flat(source, step, unit, self.places, self.lengths, flat)
        batch.remarks.update(masked_out(batch.evidence))
        return batch


def _cell(record: dict[str, Any], name: str) -> Any:
    cell = record[name] if name in record else find(record, tuple(name.split(".")), ABSENT)
    if cell is ABSENT:
        raise UsageError(_no_column(name, [".".join(key) for key, _ in leaves(record)]))
    batched = isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], list)
    return cell[0] if batched else cell


def _no_column(name: str, names: list[str]) -> str:
    listed = printable(some(names, 20)) or "none"
    return f"there is no column {shown(name)}.{suggestion(name, names)} The columns are: {listed}."


def _extend(values: "array[float]", cell: list[Any], name: str | None) -> None:
    try:
        values.fromlist(cell)
    except (TypeError, OverflowError):
        for value in cell:
            try:
                # Strict JSON has null for a value that is not finite.
                values.append(math.nan if value is None else value)
            except (TypeError, OverflowError):
                raise UsageError(f"{name} holds {shown(value)}. It must hold numbers.") from None


def _lines(file: BufferedReader) -> Rows:
    for number, line in stream_lines(file, MAX_LINE):
        try:
            yield number, json_object(line)
        except UsageError as error:
            raise UsageError(f"{file.name}, line {number}: {error}") from None


def _parquet(file: BufferedReader, source: str, columns: Columns) -> Rows:
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        table = pyarrow.parquet.ParquetFile(file)
        names, meta = table.schema_arrow.names, table.metadata
        for name in columns.values():
            if name not in names and name.partition(".")[0] not in names:
                raise UsageError(f"{source}: {_no_column(name, names)}")
        wanted = {name if name in names else name.partition(".")[0] for name in columns.values()}
        groups = map(meta.row_group, range(meta.num_row_groups))
        values = sum(max(it.column(i).num_values for i in range(it.num_columns)) for it in groups)
        size = max(1, BATCH_TOKENS * meta.num_rows // max(1, values))
        batches = table.iter_batches(size, columns=sorted(wanted), use_threads=False)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(
            f"{source} cannot be read as Parquet: {cause}. Name a whole file, and not a pipe."
        ) from None
