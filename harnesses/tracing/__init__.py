"""Replay a job while hashing each token's row between operators. See docs/explain.md."""

from typing import Any

from certify.protocol import Job
from harnesses.base import TorchHarness
from harnesses.tracing.capture import Capture, Focus
from harnesses.tracing.tracer import Tracer


def trace(
    harness: TorchHarness,
    method: str,
    job: Job,
    watched: dict[int, int],
    focus: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Run `generate` or `score`, and hash the first `watched[id]` positions of each request.

    With a `focus`, also take the operator that made one row apart, on its real inputs.
    """
    tracer = Capture(harness, watched, Focus(**focus)) if focus else Tracer(harness, watched)
    with tracer.attached():
        outcome = getattr(harness, method)(job)
    return tracer.result(job, outcome)
