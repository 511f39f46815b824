"""Join the dumps of context-parallel ranks, each of which holds a part of every response."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.core.errors import UsageError
from certify.core.wording import ranges
from certify.dumps.batch import Batch, Sample, in_batches


@dataclass(frozen=True)
class Slice:
    path: Path
    step: int
    rank: int
    size: int
    samples: list[Sample]  # Whole, with zeros for the logprobs of other ranks.
    owned: list[NDArray[np.bool_]]  # Each sample's positions that this rank holds.

    def group(self) -> tuple[Any, ...]:
        """The ranks of one group have the same tokens and masks."""
        digest = hashlib.sha256()
        for it in self.samples:
            digest.update(np.r_[len(it.mask), it.token_ids, it.mask > 0].astype(np.int64))
        return self.step, self.size, digest.digest()


def joined(parts: Iterable[Batch | Slice]) -> Iterator[Batch]:
    """Tensor-parallel peers may repeat a slice. Each whole set of them counts."""
    waiting: dict[tuple[Any, ...], list[dict[int, Slice]]] = {}
    for part in parts:
        if isinstance(part, Batch):
            yield part
            continue
        groups = waiting.setdefault(part.group(), [])
        if all(part.rank in group for group in groups):
            groups.append({})
        index = next(index for index, group in enumerate(groups) if part.rank not in group)
        groups[index][part.rank] = part
        if len(groups[index]) == part.size:
            yield from _join([part for _, part in sorted(groups.pop(index).items())])
    for group in (group for groups in waiting.values() for group in groups):
        first = group[min(group)]
        raise UsageError(
            f"{first.path} is one of {first.size} context-parallel slices, but no file has its "
            f"samples with cp_rank {ranges(set(range(first.size)) - set(group))}. "
            "Name the files of every rank."
        )


def _join(parts: list[Slice]) -> Iterator[Batch]:
    samples = parts[0].samples
    for part in parts[1:]:
        samples = [
            replace(
                whole,
                generation=np.where(owned, it.generation, whole.generation),
                training=np.where(owned, it.training, whole.training),
            )
            for whole, it, owned in zip(samples, part.samples, part.owned, strict=True)
        ]
    return in_batches(" + ".join(str(part.path) for part in parts), parts[0].step, samples)
