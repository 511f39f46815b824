"""An evidence.safetensors, read a few sequences at a time."""

import itertools
import json
import os
from collections.abc import Iterator
from io import BufferedReader
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.core.errors import UsageError
from certify.dumps.batch import BATCH_TOKENS, Batch, checked_step, complete
from certify.report.evidence import PER_TOKEN

MAX_HEADER = 2**20
REQUIRED = ("offsets", "token_ids", "mask", "generation_logprobs", "training_logprobs")
DTYPES = {
    "I64": "<i8",
    "I32": "<i4",
    "F32": "<f4",
    "BOOL": "?",
    "U8": "u1",
    "I8": "i1",
}


def read_stored(file: BufferedReader, source: str, step: int) -> Iterator[Batch]:
    try:
        yield from _batches(_Arrays(file), source, step)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"{source} is not a whole evidence file: {error!s:.200}. Copy it again."
        ) from None


class _Arrays:
    """The safetensors library maps a file, and every page that is read then stays resident."""

    def __init__(self, file: BufferedReader) -> None:
        self.file = file
        size = int.from_bytes(file.read(8), "little")
        if size > MAX_HEADER:
            raise ValueError(f"its header is over the limit of {MAX_HEADER:,} bytes")
        self.header = json.loads(file.read(size))
        self.start = 8 + size
        self.size = os.fstat(file.fileno()).st_size
        if missing := [name for name in REQUIRED if name not in self.header]:
            raise ValueError(f"it lacks {', '.join(missing)}")

    def read(self, name: str, length: int, spans: list[tuple[int, int]]) -> NDArray[Any]:
        entry = self.header[name]
        wanted = np.dtype(PER_TOKEN.get(name, "<i8"))
        dtype = np.dtype(DTYPES.get(entry["dtype"], "V1"))
        first, end = (self.start + offset for offset in entry["data_offsets"])
        if entry["shape"] != [length] or dtype.kind not in ("f" if wanted.kind == "f" else "biu"):
            raise ValueError(f"{name} is {entry['dtype']}{entry['shape']}, not {wanted}[{length}]")
        if not self.start <= first <= end <= self.size or end - first != length * dtype.itemsize:
            raise ValueError(f"{name} is cut short")
        data = bytearray()
        for start, stop in spans:
            self.file.seek(first + start * dtype.itemsize)
            data += self.file.read((stop - start) * dtype.itemsize)
        return np.frombuffer(data, dtype).astype(wanted, copy=False)

    def whole(self, name: str, length: int) -> NDArray[Any]:
        return self.read(name, length, [(0, length)])


def _batches(arrays: _Arrays, source: str, step: int) -> Iterator[Batch]:
    offsets = arrays.whole("offsets", *arrays.header["offsets"]["shape"][:1])
    lengths = np.diff(offsets)
    if offsets[:1].tolist() != [0] or (lengths < 0).any():
        raise ValueError("offsets must start at 0, and never decrease")
    count, names = len(lengths), [name for name in PER_TOKEN if name in arrays.header]
    steps = arrays.whole("step", count) if "step" in arrays.header else np.full(count, step)
    requests = arrays.whole("request", count) if "request" in arrays.header else np.arange(count)
    for chosen in _groups(steps, requests, lengths):
        spans = [(int(offsets[index]), int(offsets[index + 1])) for index in chosen]
        found = {name: arrays.read(name, int(offsets[-1]), spans) for name in names}
        step = checked_step(steps[chosen[0]], source)
        starts = np.cumsum([0, *lengths[chosen]], dtype=np.int64)
        evidence = complete(starts, step, found | {"request": requests[chosen]})
        yield Batch(source, step, "sequence", chosen, evidence)


def _groups(
    steps: NDArray[Any], requests: NDArray[Any], lengths: NDArray[Any]
) -> Iterator[list[int]]:
    """Each batch's sequences. Those of one request stay together, so that drift is seen."""
    for _, in_step in itertools.groupby(np.lexsort((requests, steps)), steps.__getitem__):
        chosen: list[int] = []
        tokens = 0
        for _, repeats in itertools.groupby(in_step, requests.__getitem__):
            if tokens >= BATCH_TOKENS:
                yield sorted(chosen)
                chosen, tokens = [], 0
            for index in map(int, repeats):
                chosen.append(index)
                tokens += int(lengths[index]) + 1
        yield sorted(chosen)
