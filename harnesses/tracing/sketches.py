"""Reduce a row to a few numbers, whose distance from another row's estimates that of the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certify.protocol import Job, Launch, Outcome
from harnesses.base import TorchHarness
from harnesses.common.recorder import RowKeys
from harnesses.tracing.hashes import multipliers
from harnesses.tracing.tracer import Tracer

BUCKETS = 32


def sketch_rows(rows: Tensor, first_column: int = 0) -> Tensor:
    """A count sketch, float32[rows, BUCKETS]. Like a hash, it adds up over column shards."""
    width = rows.shape[1]
    signed = rows.float() * multipliers(first_column, width, rows.device).sign()
    margins = first_column % BUCKETS, -(first_column + width) % BUCKETS
    return torch.nn.functional.pad(signed, margins).unflatten(1, (-1, BUCKETS)).sum(1)


class Sketcher(Tracer):
    """Adds `sketches`: [points, rows, BUCKETS], which is NaN where there is none."""

    def __init__(
        self, harness: TorchHarness, sites: Any, watched: dict[int, int], positions: Sequence[int]
    ) -> None:
        super().__init__(harness, sites, watched)
        self.positions = positions
        self.sketches: list[Tensor] = []  # Of each frame.

    def launch(self, launch: Launch, keys: RowKeys) -> None:
        super().launch(launch, np.where(np.isin(keys[:, 1:], self.positions), keys, -1))
        if self.frame is not None:
            shape = *self.frame.hashes.shape, BUCKETS
            self.sketches.append(self.frame.hashes.new_full(shape, torch.nan, dtype=torch.float32))

    def recorded(self, number: int, rows: Tensor, index: Tensor) -> None:
        # Routers and experts give no shard: each engine orders their values in its own way.
        if shard := self.about[number].get("shard"):
            found = self._locate(len(rows))
            assert found is not None
            self.sketches[-1][number, found[1]] = sketch_rows(rows[index], shard[0] * rows.shape[1])

    def result(self, job: Job, outcome: Outcome) -> dict[str, Any]:
        none = torch.zeros(len(self.points), 0, BUCKETS)
        sketches = torch.cat([none, *(each.cpu() for each in self.sketches)], 1)
        return super().result(job, outcome) | {"sketches": sketches.numpy()}
