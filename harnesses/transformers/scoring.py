"""Scoring: one teacher-forced forward pass, with no cache."""

from collections.abc import Sequence
from typing import Any

import torch

from certify.protocol import Completion, Request
from harnesses.readout import Readout, split
from harnesses.transformers.batches import padded


def teacher_force(network: Any, requests: Sequence[Request], readout: Readout) -> list[Completion]:
    inputs = padded([request.sequence for request in requests], "right", network.device)
    rows = [row for row, request in enumerate(requests) for _ in request.positions]
    columns = [position for request in requests for position in request.positions]
    tokens = inputs["input_ids"][rows, columns]
    # The logits at one position predict the next. The head skips columns that no request needs.
    kept, places = torch.tensor(columns, device=network.device).sub(1).unique(return_inverse=True)
    logits = network(**inputs, use_cache=False, logits_to_keep=kept).logits[rows, places]
    return split(readout.read(logits, tokens), [request.new_tokens for request in requests])
