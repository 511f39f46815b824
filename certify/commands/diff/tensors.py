"""Compare logprobs inside a training loop."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from certify.commands.diff.result import Diff
from certify.commands.diff.verdict import diff_batches
from certify.core.errors import UsageError
from certify.dumps.batch import UNKNOWN_TOKEN, Sample, checked_step, from_samples
from certify.dumps.contexts import CONTEXTS, first_difference
from certify.dumps.remarks import Remark
from certify.dumps.vectors import require_equal_lengths, vector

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
    generation_ids: Rows | None = None,
    training_ids: Rows | None = None,
    step: int = 0,
    out: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
) -> Diff:
    """Compare the bits of both sides' logprobs wherever `mask` is not 0.

    Tensors may be on any device, and are left as they are. With `out`, this also writes a report
    to that new folder, signed with the private key in the file `key`, or else as `certify run`
    signs. A mismatch is a verdict. Only bad input raises, with `UsageError`.

    `generation_ids` and `training_ids` are all the tokens that each side saw, prompts included,
    with any padding negative. A sample in which they differ never passes.
    """
    given = {"token_ids": token_ids, "mask": mask, "generation": generation, "training": training}
    rows = {
        name: _rows(value, name)
        for name, value in given.items()
        if value is not None or HOLDING[name] == "logprobs"
    }
    require_equal_lengths(SOURCE, rows)
    other_tokens = _other_tokens(generation_ids, training_ids, rows["training"])
    samples, aliased = [], 0
    for index, row in enumerate(zip(*rows.values(), strict=True)):
        found = dict(zip(rows, row, strict=True))
        aliased += _same_memory(found["generation"], found["training"])
        found = {name: vector(it, f"{name}[{index}]", HOLDING[name]) for name, it in found.items()}
        if index in other_tokens and len(found["generation"]) != len(found["training"]):
            found = {name: it[:0] for name, it in found.items()}  # Nothing lines up.
        require_equal_lengths(f"{SOURCE}, sample {index}", found)
        length = len(found["training"])
        absent = {"token_ids": np.full(length, UNKNOWN_TOKEN), "mask": np.ones(length, bool)}
        samples.append(Sample(**absent | found))
    batch = from_samples(SOURCE, checked_step(step, SOURCE), 0, samples)
    batch.remarks[Remark.ALIASED] = aliased
    batch.remarks[Remark.OTHER_TOKENS] = len(other_tokens)
    if other_tokens:
        first = min(other_tokens)
        batch.examples[Remark.OTHER_TOKENS] = f"sample {first}, {other_tokens[first]}"
    folder, key_file = (None if path is None else Path(path) for path in (out, key))
    result = diff_batches([batch], folder, key_file)
    if result.error:  # A full disk is no reason to stop a training job.
        warnings.warn(result.error, RuntimeWarning, stacklevel=2)
    return result


def _other_tokens(generation: Rows | None, training: Rows | None, samples: Rows) -> dict[int, str]:
    """The samples whose contexts differ, and where each first does."""
    if generation is None and training is None:
        return {}
    sides = dict(zip(CONTEXTS, map(_rows, (generation, training), CONTEXTS), strict=True))
    require_equal_lengths(SOURCE, sides | {"training": samples})
    differences = enumerate(map(first_difference, *sides.values()))
    return {index: difference for index, difference in differences if difference}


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
