"""Scoring: one teacher-forced forward pass, with no cache."""

import itertools
from collections.abc import Sequence
from typing import Literal

import torch

from certify.protocol import Completion, Request
from harnesses.common.readout import Readout, split
from harnesses.transformers.batches import packed, padded
from harnesses.transformers.passes import Forward


def teacher_force(
    forward: Forward,
    requests: Sequence[Request],
    readout: Readout,
    padding: Literal["right", "left", "packed"] = "right",
) -> tuple[list[Completion], torch.Tensor]:
    """Return the results, and the processed logprobs for a loss."""
    device, sequences = forward.network.device, [request.sequence for request in requests]
    lengths = [len(sequence) for sequence in sequences]
    # The row and the column at which each sequence starts.
    if padding == "packed":
        inputs = packed(sequences, device)
        starts = [(0, column) for column in itertools.accumulate([0, *lengths[:-1]])]
    else:
        inputs = padded(sequences, padding, device)
        starts = list(enumerate(max(lengths) - it if padding == "left" else 0 for it in lengths))
    placed = list(zip(starts, requests, strict=True))
    rows = [row for (row, _), request in placed for _ in request.positions]
    columns = [start + position for (_, start), request in placed for position in request.positions]
    tokens = inputs["input_ids"][rows, columns]
    # The logits at one position predict the next. The head skips columns that no request needs.
    own = forward.own_columns(torch.arange(inputs["input_ids"].shape[1], device=device)[None], -1)[
        0
    ]
    needed = torch.tensor(columns, device=device) - 1
    held = torch.isin(needed, own)
    kept, places = (needed[held] - own[0]).unique(return_inverse=True)
    logits = forward(requests, inputs, None, logits_to_keep=kept)
    index = torch.tensor(rows, device=device)[held] * len(kept) + places
    logits = logits.flatten(0, 1)
    # The index ascends, so it may be every row. Under TP, a copy also waits for their all-gather.
    if len(index) < len(logits) or type(logits) is not torch.Tensor:
        logits = logits.index_select(0, index)
    if forward.context_group is None:
        results, logprobs = readout.read_for_loss(logits, tokens)
    else:
        results, logprobs = readout.read_across(forward.context_group, logits, tokens, held)
    return split(results, [request.new_tokens for request in requests]), logprobs
