"""Row hashes that add up over column shards, computed where the tensor is."""

import hashlib
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

ELEMENTS_AT_ONCE = 2**22  # Bounds the int64 copy.


def hash_rows(rows: Tensor, first_column: int = 0) -> Tensor:
    """int64[rows], from the float32 bits of `rows[rows, width]`. The zeros' signs do not count."""
    width = rows.shape[1]
    if len(rows) > 1 and rows.numel() > ELEMENTS_AT_ONCE:
        chunks = rows.split(max(1, ELEMENTS_AT_ONCE // width))
        return torch.cat([hash_rows(chunk, first_column) for chunk in chunks])
    return (_bits(rows) * multipliers(first_column, width, rows.device)).sum(-1)


def hash_routing(probs: Tensor, ids: Tensor, experts: int) -> Tensor:
    """The hash of the [rows, experts] matrix that holds `probs` at `ids`, and zeros elsewhere."""
    return by_expert(_bits(probs), ids, experts)


def by_expert(hashes: Tensor, ids: Tensor, experts: int) -> Tensor:
    """Fold the hashes of each row's slots, [rows, k], whatever the order of the slots."""
    return (hashes * multipliers(0, experts, ids.device)[ids.long().clamp(0, experts - 1)]).sum(-1)


def hash_result(result: Any, rows: int) -> Tensor:
    """One hash for each row of all that an operator returned."""
    parts = [part.reshape(rows, -1) for part in tensors(result) if part.numel() % rows == 0]
    return hash_rows(parts[0] if len(parts) == 1 else torch.cat([p.float() for p in parts], 1))


def tensors(value: Any) -> list[Tensor]:
    values = value if isinstance(value, tuple | list) else [value]
    found = [each.detach() for each in values if isinstance(each, Tensor) and each.dim()]
    return [each.to_local() if isinstance(each, DTensor) else each for each in found]


@cache
def multipliers(first: int, count: int, device: torch.device) -> Tensor:
    stream = hashlib.shake_128(b"certify trace").digest(8 * (first + count))
    return torch.from_numpy(np.frombuffer(stream, "<i8")[first:] | 1).to(device)


def _bits(values: Tensor) -> Tensor:
    return (values.float() + 0.0).view(torch.int32)
