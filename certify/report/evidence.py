"""evidence.safetensors: every compared token, with both sides' results."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from certify.protocol import Completion

# The evidence's name for each side's array, and the field of `Completion` that fills it.
RESULTS = {"logprobs": "logprobs", "processed_logprobs": "processed", "digests": "digests"}
PER_TOKEN = {
    "token_ids": "<i8",
    "mask": "?",
    "generation_logprobs": "<f4",
    "training_logprobs": "<f4",
    "generation_processed_logprobs": "<f4",
    "training_processed_logprobs": "<f4",
    "generation_digests": "<i8",
    "training_digests": "<i8",
}
PER_SEQUENCE = {"scenario": "<i8", "step": "<i8", "request": "<i8"}


@dataclass(frozen=True)
class Pair:
    """Both sides' results for one sequence."""

    scenario: int
    step: int
    request: int
    prompt: tuple[int, ...]
    generation: Completion
    training: Completion


@dataclass(frozen=True)
class Evidence:
    """Sequence i is `offsets[i]:offsets[i + 1]`, and index t holds the logprob *of* token t."""

    offsets: NDArray[np.int64]
    scenario: NDArray[np.int64]
    step: NDArray[np.int64]
    request: NDArray[np.int64]
    token_ids: NDArray[np.int64]
    mask: NDArray[np.bool_]
    generation_logprobs: NDArray[np.float32]
    training_logprobs: NDArray[np.float32]
    generation_processed_logprobs: NDArray[np.float32]
    training_processed_logprobs: NDArray[np.float32]
    generation_digests: NDArray[np.int64]
    training_digests: NDArray[np.int64]

    def __post_init__(self) -> None:
        offsets = self.offsets
        if offsets.dtype != "<i8" or offsets.ndim != 1 or offsets[:1].tolist() != [0]:
            raise ValueError("offsets must be an int64 vector that starts at 0")
        if (offsets[1:] < offsets[:-1]).any():
            raise ValueError("offsets must not decrease")
        for dtypes, length in (PER_TOKEN, int(offsets[-1])), (PER_SEQUENCE, len(offsets) - 1):
            for name, dtype in dtypes.items():
                array = getattr(self, name)
                if array.dtype != dtype or array.shape != (length,):
                    raise ValueError(
                        f"{name} is {array.dtype}{list(array.shape)}, "
                        f"not {np.dtype(dtype)}[{length}]"
                    )

    @classmethod
    def from_pairs(cls, pairs: Iterable[Pair]) -> "Evidence":
        dtypes = PER_TOKEN | PER_SEQUENCE
        parts = {name: [np.empty(0, dtype)] for name, dtype in dtypes.items()}
        offsets = [0]
        for pair in pairs:
            new = pair.generation.tokens
            offsets.append(offsets[-1] + len(pair.prompt) + len(new))
            parts["token_ids"] += [np.array(pair.prompt, np.int64), new]
            parts["mask"] += [np.zeros(len(pair.prompt), bool), np.ones(len(new), bool)]
            for name in PER_SEQUENCE:
                parts[name].append(np.array([getattr(pair, name)], np.int64))
            for role in "generation", "training":
                for name, source in RESULTS.items():
                    values = getattr(getattr(pair, role), source)
                    parts[f"{role}_{name}"] += [np.zeros(len(pair.prompt), values.dtype), values]
        arrays = {name: np.concatenate(pieces) for name, pieces in parts.items()}
        return cls(offsets=np.array(offsets, np.int64), **arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Evidence":
        """Raise `ValueError` unless `data` is well-formed evidence."""
        try:
            arrays = safetensors.numpy.load(data)
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"not a safetensors file of NumPy arrays: {error}") from None
        names = {field.name for field in fields(cls)}
        if arrays.keys() != names:
            raise ValueError(f"missing or unknown arrays: {sorted(names ^ arrays.keys())}")
        return cls(**arrays)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(vars(self))

    def bits_digest(self) -> str:
        """SHA-256 of the tokens and result bits alone, so that a rerun reproduces it."""
        digest = hashlib.sha256()
        for name in "offsets", *PER_TOKEN:
            digest.update(getattr(self, name).tobytes())
        return digest.hexdigest()

    def span(self, sequence: int) -> slice:
        return slice(int(self.offsets[sequence]), int(self.offsets[sequence + 1]))

    def count(self, flags: NDArray[np.bool_]) -> NDArray[np.int64]:
        """How many tokens of each sequence are flagged."""
        return np.diff(np.searchsorted(np.flatnonzero(flags), self.offsets))

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """Each sequence's value, for each of its tokens."""
        return np.repeat(values, np.diff(self.offsets))
