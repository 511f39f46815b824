"""Records from a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow  # type: ignore[import-untyped]
import pyarrow.parquet  # type: ignore[import-untyped]

from certify.core.errors import UsageError
from certify.core.textfile import MIB, read_bytes
from certify.inputs.records import FIELDS, field_name, no_field_error


def parquet_records(path: Path, limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's prompt columns, which may unpack to at most `limit` bytes."""
    data = read_bytes(path, limit)
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        names = file.schema_arrow.names
        columns = [name for name in names if field_name(name) in FIELDS]
        if not columns:
            raise no_field_error(str(path), names)
        number = size = 0
        for batch in file.iter_batches(batch_size=256, columns=columns, use_threads=False):
            size += batch.nbytes
            if size > limit:
                raise UsageError(
                    f"{path} unpacks past the limit of {limit // MIB} MiB. Use fewer prompts."
                )
            for record in batch.to_pylist():
                number += 1
                yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(
            f"{path} cannot be read as Parquet: {cause}. Copy or export it again."
        ) from None
