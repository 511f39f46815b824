"""What slime's --save-debug-train-data writes. It is a pickle, so nothing but data is loaded."""

import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.core.errors import UsageError
from certify.core.wording import shown
from certify.dumps.batch import Batch, Sample, checked_step, in_batches
from certify.dumps.slices import Slice
from certify.dumps.vectors import require_equal_lengths, vector

MAX_TOKENS = 2**24  # Of one sample: a view can claim any length.
MAX_RANKS = 4096
Vector = NDArray[Any]
RESPONSE = {
    "loss_masks": "zeros and ones",
    "rollout_log_probs": "logprobs",
    "log_probs": "logprobs",
}


def read_slime(path: Path, step: int) -> Iterator[Batch | Slice]:
    dump = _load(path)
    records = [(it, f"{path}, sample {index}") for index, it in enumerate(_records(dump, path))]
    step = checked_step(dump.get("rollout_id", step), str(path))
    rank, size = dump.get("cp_rank", 0), dump.get("cp_size", 1)
    if not (type(rank) is type(size) is int and 0 <= rank < size <= MAX_RANKS):
        raise UsageError(
            f"{path} has cp_rank={shown(rank)} and cp_size={shown(size)}. Check what wrote it."
        )
    if size == 1:
        yield from in_batches(str(path), step, (_sample(*_vectors(*it), it[1]) for it in records))
    elif records:
        padded = dump.get("qkv_format") == "bshd"
        samples, owned = zip(*(_slice(*it, rank, size, padded) for it in records), strict=True)
        yield Slice(path, step, rank, size, list(samples), list(owned))


def _records(dump: Any, path: Path) -> list[Any]:
    """Before format_version 2, each rank saved `rollout_data`, with a list for each key."""
    fields = dump if isinstance(dump, dict) else {}
    version, samples, data = map(fields.get, ("format_version", "samples", "rollout_data"))
    if isinstance(version, int) and version == 2 and isinstance(samples, list):
        return samples
    if version is None and isinstance(data, dict):
        keys = "tokens", "response_lengths", "max_seq_lens", *RESPONSE
        columns = {k: data[k] for k in keys if isinstance(data.get(k), list)}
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


def _vectors(record: Any, place: str) -> tuple[Vector, dict[str, Vector]]:
    if not isinstance(record, dict) or record.get("tokens") is None:
        raise UsageError(f"{place} has no tokens. Check what wrote the file.")
    found = {}
    for key, holding in (RESPONSE | {"tokens": "token ids"}).items():
        if (value := record.get(key)) is not None:
            if hasattr(value, "numel") and value.numel() > MAX_TOKENS:
                raise UsageError(f"{place}: {key} is over the limit of {MAX_TOKENS:,} tokens.")
            found[key] = vector(value, f"{place}: {key}", holding)
    return found.pop("tokens"), found


def _slice(record: Any, place: str, rank: int, size: int, padded: bool) -> tuple[Sample, Vector]:
    """Miles cuts a sequence's logits into 2 × size chunks. A rank has one from each end."""
    tokens, found = _vectors(record, place)
    response = len(found["loss_masks"]) if "loss_masks" in found else record.get("response_lengths")
    length = record.get("max_seq_lens") if padded else len(tokens)
    if not (type(response) is type(length) is int and 0 <= response < len(tokens) <= length):
        raise UsageError(
            f"{place} is a context-parallel slice, but its response_lengths or max_seq_lens is "
            "absent or does not fit its tokens. Check what wrote the file."
        )
    # The logits of position p score token p + 1.
    chunk = (np.arange(len(tokens)) - 1) // -(-min(length, MAX_TOKENS) // (2 * size))
    owned = np.isin(chunk, [rank, 2 * size - 1 - rank])
    owned[: len(tokens) - response] = False
    whole = {"loss_masks": found.pop("loss_masks", np.ones(response))}
    for key, values in found.items():
        if len(values) != owned.sum():
            raise UsageError(
                f"{place}: {key} has {len(values)} entries, but rank {rank} of {size} holds "
                f"{owned.sum()} of its tokens. Check what wrote the file."
            )
        whole[key] = np.zeros(response, values.dtype)
        whole[key][owned[len(tokens) - response :]] = values
    return _sample(tokens, whole, place), owned


def _sample(tokens: Vector, found: dict[str, Vector], place: str) -> Sample:
    require_equal_lengths(place, found)
    response = len(next(iter(found.values()), tokens))
    if response > len(tokens):
        raise UsageError(f"{place} has {response} logprobs, but only {len(tokens)} tokens.")
    # These cover the response alone, which ends the sequence.
    absent = np.zeros(response, np.float32)
    vectors = dict.fromkeys(RESPONSE, absent) | {"loss_masks": absent + 1} | found
    prompt = np.zeros(len(tokens) - response, np.float32)
    return Sample(tokens, *(np.concatenate([prompt, each]) for each in vectors.values()))
