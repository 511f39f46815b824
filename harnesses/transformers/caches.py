"""Transformers' cache for a batch whose members change, and the keys of finished requests."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, DynamicLayer

from harnesses.transformers import compat

# One sequence's keys and values, layer after layer, each [tokens, heads, size], and then the two
# states of each recurrent layer. It may be empty.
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
        kinds = getattr(network.config, "layer_types", None) or [""] * len(self.cache.layers)
        self.attending = [i for i, it in enumerate(self.cache.layers) if type(it) is DynamicLayer]
        self.recurrent = [i for i, kind in enumerate(kinds) if kind in compat.RECURRENT_LAYERS]
        if any(rows):
            self._restore(rows)

    def _restore(self, rows: Sequence[Keys]) -> None:
        """Padding on the left makes an empty row's keys and its states zeros."""
        empty = [tensor[:0] for tensor in next(filter(None, rows))]
        tensors = (
            pad_sequence(list(column), batch_first=True, padding_side="left")
            for column in zip(*(keys or empty for keys in rows), strict=True)
        )
        for layer in self.attending:
            self.cache.update(next(tensors).transpose(1, 2), next(tensors).transpose(1, 2), layer)
        for layer in self.recurrent:
            compat.set_recurrent_states(self.cache.layers[layer], next(tensors), next(tensors))
            compat.count_recurrent_columns(self.cache.layers[layer], self.mask.shape[1])

    def row(self, index: int) -> Keys:
        columns = self.mask[index].nonzero()[:, 0]
        layers = self.cache.layers
        tensors = (it for i in self.attending for it in (layers[i].keys, layers[i].values))
        keys = [tensor[index].transpose(0, 1).index_select(0, columns) for tensor in tensors]
        return keys + [
            it[index] for i in self.recurrent for it in compat.recurrent_states(layers[i])
        ]

    def keep(self, rows: Sequence[int]) -> None:
        indices = torch.tensor(rows, device=self.mask.device)
        if rows[-1] == len(rows) - 1 and len(self.attending) == len(self.cache.layers):
            self.cache.batch_select_indices(slice(len(rows)))  # The first rows need no copy.
        else:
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
