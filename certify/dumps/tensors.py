"""Compare logprobs inside a training loop."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from certify.dumps.batch import UNKNOWN_TOKEN, Sample, checked_step, from_samples
from certify.dumps.diff import diff_batches
from certify.dumps.remarks import Remark
from certify.dumps.result import Diff
from certify.dumps.vectors import require_equal_lengths, vector
from certify.errors import UsageError

SOURCE = "compare_logprobs"
HOLDING = {
    "token_ids": "token ids",
    "mask": "zeros and ones",
    "generation": "logprobs",
    "training": "logprobs",
}


class Rows(Protocol):
    """A [sequences, tokens] tensor or array, a list of vectors of any lengths, or one vector."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...


def compare_logprobs(
    generation: Rows,
    training: Rows,
    mask: Rows | None = None,
    *,
    token_ids: Rows | None = None,
    step: int = 0,
    out: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
) -> Diff:
    """Compare the bits of both sides' logprobs wherever `mask` is not 0.

    Tensors may be on any device, and are left as they are. With `out`, this also writes a report
    to that new folder, signed with the private key in the file `key`, or else as `certify run`
    signs. A mismatch is a verdict. Only bad input raises, with `UsageError`.
    """
    given = {"token_ids": token_ids, "mask": mask, "generation": generation, "training": training}
    rows = {
        name: _rows(value, name)
        for name, value in given.items()
        if value is not None or HOLDING[name] == "logprobs"
    }
    require_equal_lengths(SOURCE, rows)
    samples, aliased = [], 0
    for index, row in enumerate(zip(*rows.values(), strict=True)):
        found = dict(zip(rows, row, strict=True))
        aliased += _same_memory(found["generation"], found["training"])
        found = {name: vector(it, f"{name}[{index}]", HOLDING[name]) for name, it in found.items()}
        require_equal_lengths(f"{SOURCE}, sample {index}", found)
        length = len(found["training"])
        absent = {"token_ids": np.full(length, UNKNOWN_TOKEN), "mask": np.ones(length, bool)}
        samples.append(Sample(**absent | found))
    batch = from_samples(SOURCE, checked_step(step, SOURCE), 0, samples)
    batch.remarks[Remark.ALIASED] = aliased
    folder, key_file = (None if path is None else Path(path) for path in (out, key))
    return diff_batches([batch], folder, key_file)


def _rows(value: Any, name: str) -> list[Any]:
    if getattr(value, "ndim", None) == 1 and value.dtype != object:
        return [value]
    try:
        rows = list(value)
    except TypeError:
        raise UsageError(f"{name} is {value!r:.40}. Pass a [sequences, tokens] tensor.") from None
    flat = not rows or np.isscalar(rows[-1]) or getattr(rows[-1], "ndim", None) == 0
    return [value] if flat else rows


def _same_memory(first: Any, second: Any) -> bool:
    """Trainers that skip scoring use generation's tensor for both sides."""
    if hasattr(first, "data_ptr") and hasattr(second, "data_ptr"):
        return bool(first.numel()) and first.data_ptr() == second.data_ptr()
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.shares_memory(first, second)
    return first is second and bool(first)
