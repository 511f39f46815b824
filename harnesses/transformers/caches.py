"""Transformers' cache for a batch whose members change, and the keys of finished requests."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, DynamicLayer

# One sequence's keys and values, layer after layer, each [tokens, heads, size]. It may be empty.
Keys = list[torch.Tensor]
PREFIX_TOKENS = 8192


def can_rearrange(config: Any) -> bool:
    """A sliding window or a recurrent state cannot be cut at a token."""
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)


class BatchCache:
    """A row for each sequence. `mask` marks the columns that hold its tokens."""

    def __init__(self, network: Any, rows: Sequence[Keys]) -> None:
        self.cache = DynamicCache(config=network.config)
        lengths = torch.tensor([len(keys[0]) if keys else 0 for keys in rows])
        self.mask = (torch.arange(int(lengths.max()), 0, -1) <= lengths[:, None]).long()
        self.mask = self.mask.to(network.device)
        empty = [tensor[:0] for tensor in next(filter(None, rows), [])]
        tensors = [
            pad_sequence(list(column), batch_first=True, padding_side="left").transpose(1, 2)
            for column in zip(*(keys or empty for keys in rows), strict=True)
        ]
        for layer, (key, value) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            self.cache.update(key, value, layer)

    def row(self, index: int) -> Keys:
        columns = self.mask[index].nonzero()[:, 0]
        tensors = (tensor for layer in self.cache.layers for tensor in (layer.keys, layer.values))
        return [tensor[index].transpose(0, 1).index_select(0, columns) for tensor in tensors]

    def keep(self, rows: Sequence[int]) -> None:
        indices = torch.tensor(rows, device=self.mask.device)
        self.cache.reorder_cache(indices)
        self.mask = self.mask[indices]


class PrefixCache:
    """The newest sequences, up to `PREFIX_TOKENS` tokens in all."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, ...], Keys] = {}

    def store(self, tokens: Sequence[int], keys: Keys) -> None:
        self.entries[tuple(tokens)] = keys
        while sum(map(len, self.entries)) > PREFIX_TOKENS:
            del self.entries[next(iter(self.entries))]

    def find(self, tokens: Sequence[int]) -> Keys:
        """The keys of the longest known prefix."""
        shared = {_shared(known, tokens): known for known in self.entries}
        length = max(shared, default=0)
        return [tensor[:length] for tensor in self.entries[shared[length]]] if length else []

    def clear(self) -> None:
        self.entries.clear()


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    unequal = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))
