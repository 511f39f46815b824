"""Scoring: one teacher-forced forward pass, with no cache."""

from collections.abc import Sequence

import torch

from certify.protocol import Completion, Request
from harnesses.readout import Readout, split
from harnesses.transformers.batches import padded
from harnesses.transformers.passes import Forward


def teacher_force(
    forward: Forward, requests: Sequence[Request], readout: Readout
) -> tuple[list[Completion], torch.Tensor]:
    """Return the results, and the processed logprobs for a loss."""
    network = forward.network
    inputs = padded([request.sequence for request in requests], "right", network.device)
    rows = [row for row, request in enumerate(requests) for _ in request.positions]
    columns = [position for request in requests for position in request.positions]
    tokens = inputs["input_ids"][rows, columns]
    # The logits at one position predict the next. The head skips columns that no request needs.
    kept, places = torch.tensor(columns, device=network.device).sub(1).unique(return_inverse=True)
    logits = forward(requests, inputs, None, logits_to_keep=kept)[rows, places]
    results, logprobs = readout.read_for_loss(logits, tokens)
    return split(results, [request.new_tokens for request in requests]), logprobs
