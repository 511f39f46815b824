"""Lay sequences out as the inputs of a Transformers model."""

from collections.abc import Sequence
from typing import Literal

import torch

Inputs = dict[str, torch.Tensor]


def padded(
    sequences: Sequence[Sequence[int]], side: Literal["left", "right"], device: torch.device
) -> Inputs:
    width = max(map(len, sequences))
    gaps = ((list(sequence), [-1] * (width - len(sequence))) for sequence in sequences)
    ids = torch.tensor([gap + row if side == "left" else row + gap for row, gap in gaps]).to(device)
    mask = (ids >= 0).long()
    return {
        "input_ids": ids.clamp(min=0),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }


def packed(sequences: Sequence[Sequence[int]], device: torch.device) -> Inputs:
    """One row with no mask: Transformers starts a new sequence where the positions restart."""
    ids = [token for sequence in sequences for token in sequence]
    positions = [position for sequence in sequences for position in range(len(sequence))]
    return {
        "input_ids": torch.tensor([ids], device=device),
        "position_ids": torch.tensor([positions], device=device),
    }
