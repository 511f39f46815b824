"""Generation: one prefill, then a token at a time from Transformers' cache."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from certify.protocol import Completion, Progress, Request
from harnesses.readout import Readout, join, split
from harnesses.transformers.batches import padded
from harnesses.transformers.passes import Forward


@torch.no_grad()
def decode(
    forward: Forward, requests: Sequence[Request], readout: Readout, progress: Progress
) -> list[Completion]:
    """Decode the requests together. One that has all its tokens leaves the batch."""
    network = forward.network
    cache = DynamicCache(config=network.config)
    inputs = padded([request.prompt for request in requests], "left", network.device)
    steps: dict[int, list[Completion]] = {request.id: [] for request in requests}
    active = list(requests)
    for step in range(max(request.new_tokens for request in requests)):
        logits = forward(active, inputs, cache, logits_to_keep=1)[:, -1]
        tokens = readout.choose(logits, [(request, step) for request in active])
        results = split(readout.read(logits, tokens), [1] * len(active))
        for request, result in zip(active, results, strict=True):
            steps[request.id].append(result)
        progress(len(active))

        inputs = {
            "input_ids": tokens[:, None],
            "attention_mask": pad(inputs["attention_mask"], (0, 1), value=1),
            "position_ids": inputs["position_ids"][:, -1:] + 1,
        }
        staying = [row for row, request in enumerate(active) if request.new_tokens > step + 1]
        if 0 < len(staying) < len(active):
            cache.batch_select_indices(torch.tensor(staying, device=network.device))
            inputs = {name: tensor[staying] for name, tensor in inputs.items()}
            active = [active[row] for row in staying]
    return [join(steps[request.id]) for request in requests]
