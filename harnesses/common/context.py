"""Context parallelism with the bits of one rank.

Each rank holds some of a sequence's rows. Around attention and the Mamba scan, the ranks trade
those for all rows of some heads. A head needs no other, so no sum is ever split.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from certify.protocol import UsageError
from harnesses.kernels.collectives import exchange


@dataclass(frozen=True)
class Context:
    """The ranks of `group` hold equally many rows. Tensors are [rows, heads, ...]."""

    group: Any
    # Each rank's rows among the whole, end to end. None is one run for each, in rank order.
    places: Tensor | None = None

    def parts(self, heads: int) -> int:
        """Into how many the heads are cut. If that is fewer than the ranks, some repeat work."""
        return math.gcd(heads, self.group.size())

    def own(self, whole: Tensor) -> Tensor:
        return self._by_rank(whole)[self.group.rank()]

    def to_heads(self, x: Tensor, parts: int) -> Tensor:
        """Every rank's rows, of this rank's part of the heads."""
        cut = x.unflatten(1, (parts, -1)).transpose(0, 1)
        sent = cut.expand(self.group.size() // parts, *cut.shape).flatten(0, 1)
        arrived = exchange(sent, self.group).flatten(0, 1)
        return arrived if self.places is None else arrived[self.places.argsort()]

    def to_rows(self, y: Tensor, parts: int) -> Tensor:
        """The way back."""
        arrived = exchange(self._by_rank(y), self.group).unflatten(0, (-1, parts))
        return arrived[self.group.rank() // parts].transpose(0, 1).flatten(1, 2)

    def attention_inputs(self, q: Tensor, *keys: Tensor) -> list[Tensor]:
        """`to_heads`, with a copy of a key head for each part that reads it.

        `keys` are the keys and values or, where the values are part of the keys, those alone.
        """
        parts = self.parts(q.shape[1])
        copies = parts // math.gcd(parts, keys[0].shape[1])
        copied = (it.repeat_interleave(copies, 1) if copies > 1 else it for it in keys)
        return [self.to_heads(it, parts) for it in (q, *copied)]

    def own_heads(self, sinks: Tensor | None) -> Tensor | None:
        """Of a parameter [heads], for this rank's part of `attention_inputs`."""
        if sinks is None:
            return None
        parts = self.parts(len(sinks))
        return sinks.chunk(parts)[self.group.rank() % parts]

    def _by_rank(self, whole: Tensor) -> Tensor:
        ordered = whole if self.places is None else whole[self.places]
        return ordered.unflatten(0, (self.group.size(), -1))


@lru_cache(8)
@torch.inference_mode(False)
def zigzag(group: Any, offsets: tuple[int, ...], device: torch.device) -> Context:
    """Megatron's layout: of each sequence's 2 × CP chunks, rank r has the r-th from either end."""
    ranks, sequences = group.size(), []
    for start, stop in pairwise(offsets):
        if (stop - start) % (2 * ranks):
            raise UsageError(
                f"A sequence has {stop - start} tokens, which context parallelism cannot cut into "
                f"{2 * ranks} equal chunks. Pad each sequence to a multiple of that."
            )
        chunks = torch.arange(start, stop).view(2 * ranks, (stop - start) // (2 * ranks))
        sequences.append(torch.cat([chunks[:ranks], chunks[ranks:].flip(0)], 1))
    return Context(group, torch.cat(sequences, 1).flatten().to(device))
