"""Lay sequences out as the inputs of a Transformers model."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch.nn.utils.rnn import pad_sequence


def padded(
    sequences: Sequence[Sequence[int]], side: Literal["left", "right"], device: torch.device
) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(sequence, device=device) for sequence in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    mask = (ids >= 0).long()
    return {
        "input_ids": ids.clamp(min=0),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }
