"""What slime's --save-debug-train-data writes. It is a pickle, so nothing but data is loaded."""

import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from certify.core.errors import UsageError
from certify.dumps.batch import BATCH_TOKENS, Batch, Sample, checked_step, from_samples
from certify.dumps.remarks import masked_out
from certify.dumps.vectors import require_equal_lengths, vector

MAX_TOKENS = 2**24  # Of one sample: a view can claim any length.
RESPONSE = {
    "loss_masks": "zeros and ones",
    "rollout_log_probs": "logprobs",
    "log_probs": "logprobs",
}


def read_slime(path: Path, step: int) -> Iterator[Batch]:
    dump = _load(path)
    records = _records(dump, path)
    step = checked_step(dump.get("rollout_id", step), str(path))
    pending: list[Sample] = []
    tokens = 0
    for index, record in enumerate(records):
        pending.append(_sample(record, f"{path}, sample {index}"))
        tokens += len(pending[-1].mask) + 1
        if tokens >= BATCH_TOKENS or index + 1 == len(records):
            batch = from_samples(str(path), step, index + 1 - len(pending), pending)
            batch.remarks.update(masked_out(batch.evidence))
            yield batch
            pending, tokens = [], 0


def _records(dump: Any, path: Path) -> list[Any]:
    """Before format_version 2, each rank saved `rollout_data`, with a list for each key."""
    fields = dump if isinstance(dump, dict) else {}
    version, samples, data = map(fields.get, ("format_version", "samples", "rollout_data"))
    if isinstance(version, int) and version == 2 and isinstance(samples, list):
        return samples
    if version is None and isinstance(data, dict):
        columns = {k: data[k] for k in ("tokens", *RESPONSE) if isinstance(data.get(k), list)}
        require_equal_lengths(str(path), columns)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    raise UsageError(
        f"{path} is not a slime dump with format_version 2 and a list of samples. "
        "Write one with --save-debug-train-data, or use certify.compare_logprobs."
    )


def _load(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise UsageError(f"{path} was saved by torch. Install torch to read it.") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds objects other than tensors and plain data, and loading them could run "
            "code. Save it again with tensors, lists and numbers alone."
        ) from None
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise UsageError(
            f"{path} is not a whole file from torch.save ({type(error).__name__}). Copy it again."
        ) from None


def _sample(record: Any, place: str) -> Sample:
    if not isinstance(record, dict) or record.get("tokens") is None:
        raise UsageError(f"{place} has no tokens. Check what wrote the file.")
    found = {}
    for key, holding in (RESPONSE | {"tokens": "token ids"}).items():
        if (value := record.get(key)) is not None:
            if hasattr(value, "numel") and value.numel() > MAX_TOKENS:
                raise UsageError(f"{place}: {key} is over the limit of {MAX_TOKENS:,} tokens.")
            found[key] = vector(value, f"{place}: {key}", holding)
    tokens = found.pop("tokens")
    require_equal_lengths(place, found)
    response = len(next(iter(found.values()), tokens))
    if response > len(tokens):
        raise UsageError(f"{place} has {response} logprobs, but only {len(tokens)} tokens.")
    # These cover the response alone, which ends the sequence.
    absent = np.zeros(response, np.float32)
    vectors = dict.fromkeys(RESPONSE, absent) | {"loss_masks": absent + 1} | found
    prompt = np.zeros(len(tokens) - response, np.float32)
    return Sample(tokens, *(np.concatenate([prompt, each]) for each in vectors.values()))
