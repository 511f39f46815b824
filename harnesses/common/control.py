"""The conditions of a scoring pass, and the control: a difference planted inside it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from certify.protocol import Job

GAIN = 1 + 2**-4  # At least eight BF16 steps, so rounding cannot swallow it.


@contextmanager
def scoring(job: Job, first_layer: torch.nn.Module | None) -> Iterator[None]:
    """A later pipeline stage has no `first_layer`."""
    planted = first_layer if job.control else None
    with (
        torch.set_grad_enabled(job.schedule.gradients),
        # No backward pass follows, so the autograd graph need keep no activations.
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
        nullcontext() if planted is None else planted.register_forward_hook(_plant),
    ):
        yield


def _plant(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
    """Scale every other channel of a layer's output: the next norm would undo a uniform gain."""
    hidden = (output[0] if isinstance(output, tuple) else output).clone()
    hidden[..., ::2] *= GAIN
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden
