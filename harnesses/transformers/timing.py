"""Time Transformers' forward passes in the plainest loops that use them."""

from typing import Any

import torch
from transformers import DynamicCache

from certify.protocol import Job, Lap, Work
from harnesses.common.timing import Head, Stopwatch, drop_gradients, now
from harnesses.transformers import compat
from harnesses.transformers.passes import Forward


@torch.no_grad()
def time_generation(network: Any, job: Job, head: Head) -> dict[Work, Lap]:
    network.eval()
    options = {compat.cache_argument(network): DynamicCache(config=network.config)}
    stopwatch = Stopwatch(job, network.device)
    tokens = torch.tensor([request.prompt for request in job.requests], device=network.device)
    for _ in range(job.requests[0].new_tokens):
        stopwatch.before_pass(len(tokens), tokens.numel())
        logits = network(input_ids=tokens, use_cache=True, logits_to_keep=1, **options).logits
        tokens = head.draw(logits[:, -1])[:, None]
    return stopwatch.stop()


@torch.enable_grad()
def time_training(forward: Forward, job: Job, head: Head) -> dict[Work, Lap]:
    network = forward.network.train()
    tokens = torch.tensor([request.sequence for request in job.requests], device=network.device)
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    inputs = {"input_ids": tokens} | ({"position_ids": positions} if forward.context_group else {})
    start = now(network.device)
    head.loss(forward(job.requests, inputs, None), forward.own_columns(tokens)).backward()
    lap = Lap(tokens.numel(), now(network.device) - start)
    drop_gradients(network)
    return {"training": lap}
