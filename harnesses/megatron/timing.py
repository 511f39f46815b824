"""Time Megatron's dynamic engine, and its forward and backward schedule."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core.inference.sampling_params import SamplingParams

from certify.protocol import Job, Lap, UsageError, Work
from harnesses.common.timing import Head, Stopwatch, drop_gradients, now
from harnesses.megatron.compat.engine import Pass, observed
from harnesses.megatron.scoring import Microbatch, run_schedule


def time_generation(engine: Any, job: Job, head: Head) -> dict[Work, Lap]:
    """Every rank has the same requests, and so runs the same number of passes."""
    engine.reset()
    stopwatch = Stopwatch(job, head.device)

    def around(run: Pass) -> AbstractContextManager:
        stopwatch.before_pass(len(run.spans), sum(rows for *_, rows in run.spans), run.graph)
        return nullcontext()

    with observed(engine, around, lambda logits, _: head.draw(logits)):
        for id, request in enumerate(job.requests):
            sampling = SamplingParams(num_tokens_to_generate=request.new_tokens, termination_id=-1)
            engine.add_request(id, list(request.prompt), sampling)
        while engine.requests:
            rows = stopwatch.tokens.total()
            if engine.failed_request_ids or (
                not engine.step_modern()["finished_requests"] and stopwatch.tokens.total() == rows
            ):
                raise UsageError(
                    "Megatron has no room for the bench's requests. Raise max_sequence_length, "
                    "max_tokens or buffer_size_gb in generation.options."
                )
    return stopwatch.stop()


def time_training(network: Any, job: Job, head: Head, alignment: int) -> dict[Work, Lap]:
    """One microbatch. Without Megatron's data-parallel wrapper, no gradient is reduced."""
    cp, device = network.pg_collection.cp, head.device
    batch = Microbatch.of(job.requests, False, alignment, cp.size())
    own = batch.columns(cp)
    tokens, positions = (
        torch.tensor(it[:, own], device=device) for it in (batch.tokens, batch.keys[..., 1])
    )

    def forward(_: Any, model: Any) -> Any:
        output = model(tokens, positions, None, runtime_gather_output=True)
        return output, lambda logits: (head.loss(logits, tokens), {})

    start = now(device)
    run_schedule(network, forward, [batch], forward_only=False)
    lap = Lap(batch.rows, now(device) - start)
    drop_gradients(network)
    return {"training": lap}
