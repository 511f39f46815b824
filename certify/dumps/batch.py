"""What every reader yields: a bounded number of one step's sequences, as evidence."""

import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.comparison.bits import bits
from certify.core.errors import UsageError
from certify.dumps.remarks import Remark, masked_out
from certify.report.evidence import Evidence

BATCH_TOKENS = 2**18  # A reader ends a batch once it has this many.
MAX_STEP = 2**63 - 1
UNKNOWN_TOKEN = -1


@dataclass(frozen=True)
class Batch:
    source: str
    step: int
    unit: str  # What the source calls a sequence's place in it: "line" or "sample".
    places: Sequence[int]
    evidence: Evidence
    remarks: Counter[Remark] = field(default_factory=Counter)
    examples: dict[Remark, str] = field(default_factory=dict)  # Where each was first found.


@dataclass(frozen=True)
class Unread:
    """Something in a folder that may hold logprobs, and is only named."""

    source: str


@dataclass(frozen=True)
class Sample:
    """One sequence's vectors, of equal length. A side that was not recorded is zeros."""

    token_ids: NDArray[Any]
    mask: NDArray[Any]
    generation: NDArray[Any]
    training: NDArray[Any]


def from_samples(source: str, step: int, first: int, samples: Sequence[Sample]) -> Batch:
    places = range(first, first + len(samples))
    flat = Sample(*map(np.concatenate, zip(*(vars(it).values() for it in samples), strict=True)))
    return from_flat(source, step, "sample", places, [len(it.mask) for it in samples], flat)


def in_batches(source: str, step: int, samples: Iterable[Sample]) -> Iterator[Batch]:
    """With a count of the samples that are masked out whole."""
    first, rest = 0, iter(samples)
    while True:
        pending, tokens = [], 0
        while tokens < BATCH_TOKENS and (sample := next(rest, None)):
            pending.append(sample)
            tokens += len(sample.mask) + 1
        if not pending:
            return
        batch = from_samples(source, step, first, pending)
        batch.remarks.update(masked_out(batch.evidence))
        yield batch
        first += len(pending)


def from_flat(
    source: str, step: int, unit: str, places: Sequence[int], lengths: Sequence[int], flat: Sample
) -> Batch:
    """`flat` holds the sequences end to end. Its logprobs are float32 or float64."""
    offsets = np.cumsum([0, *lengths], dtype=np.int64)
    invalid = np.flatnonzero(~(flat.mask >= 0))
    if len(invalid):
        place = places[int(np.searchsorted(offsets, invalid[0], "right")) - 1]
        raise UsageError(
            f"{source}, {unit} {place}: the mask holds {flat.mask[invalid[0]]}. Use 0 and 1."
        )
    mask = flat.mask > 0
    with np.errstate(all="ignore"):
        generation, training = flat.generation.astype("<f4"), flat.training.astype("<f4")
    finite = mask & np.isfinite(generation) & np.isfinite(training)
    rounded = finite & ((generation != flat.generation) | (training != flat.training))
    hidden = rounded & (bits(generation) == bits(training)) & (flat.generation != flat.training)
    remarks = Counter({Remark.ROUNDED: int(rounded.sum()), Remark.HIDDEN: int(hidden.sum())})
    arrays = {
        "token_ids": flat.token_ids.astype("<i8"),
        "mask": mask,
        "generation_logprobs": generation,
        "training_logprobs": training,
    }
    return Batch(source, step, unit, places, complete(offsets, step, arrays), remarks)


def complete(offsets: NDArray[np.int64], step: int, arrays: dict[str, NDArray[Any]]) -> Evidence:
    """Evidence from what a dump holds: usually one kind of logprob, and no logits rows."""
    sequences = len(offsets) - 1
    absent: dict[str, NDArray[Any]] = {
        "scenario": np.zeros(sequences, np.int64),
        "step": np.full(sequences, step, np.int64),
        "request": np.arange(sequences, dtype=np.int64),
    }
    for role in "generation", "training":
        absent[f"{role}_processed_logprobs"] = arrays[f"{role}_logprobs"]
        absent[f"{role}_digests"] = np.zeros(offsets[-1], np.int64)
    return Evidence(offsets=offsets, **absent | arrays)


def checked_step(step: Any, source: str) -> int:
    with suppress(TypeError):
        if 0 <= (number := operator.index(step)) <= MAX_STEP:
            return number
    raise UsageError(f"{source}: the step {step!r:.40} is not a whole number from 0 up.")


def named_step(path: Path) -> int | None:
    found = re.search(r"step[_-]?([0-9]{1,18})", path.name, re.IGNORECASE)
    return int(found[1]) if found else None
