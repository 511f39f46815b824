"""Tensors, arrays and lists as NumPy arrays, with no change to any value."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.core.errors import UsageError

KINDS = {"logprobs": "f", "token ids": "iu", "zeros and ones": "biuf"}


def vector(value: Any, name: str, holding: str) -> NDArray[Any]:
    """`value` holds one of `KINDS`. Logprobs come back as float32, or float64 if they were."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            # NumPy has no bfloat16. Float32 holds each such value exactly.
            narrow = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if narrow else value).numpy()
        elif isinstance(value, list) and holding == "logprobs":
            # Engines give None for a sequence's first token, which has no logprob.
            value = [math.nan if each is None else each for each in value]
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is not a vector of {holding}: {error!s:.200}") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in KINDS[holding]):
        raise UsageError(f"{name} is {array.dtype}{list(array.shape)}, not a vector of {holding}.")
    return array.astype(np.float32) if array.dtype == np.float16 else array


def require_equal_lengths(place: str, vectors: dict[str, Any]) -> None:
    if len(set(map(len, vectors.values()))) > 1:
        lengths = ", ".join(f"{name} has {len(each)}" for name, each in vectors.items())
        raise UsageError(f"{place}: {lengths} entries. They must line up one to one.")
