"""Every forward pass goes through here, and is recorded as the model receives it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from certify.protocol import Launch, Request
from harnesses.recorder import Recorder
from harnesses.reductions import ReductionWatch
from harnesses.transformers import compat

# Watching doubles the cost of a pass, and later decode steps repeat the first one's operators.
WATCHED_PASSES = 2


class Forward:
    def __init__(
        self, network: Any, recorder: Recorder | None = None, watch: ReductionWatch | None = None
    ) -> None:
        self.network, self.recorder, self.watch = network, recorder, watch
        self._cache_argument = compat.cache_argument(network)

    def __call__(
        self, requests: Sequence[Request], inputs: dict[str, Any], cache: Any, **options: Any
    ) -> torch.Tensor:
        """Return the logits. Each request has one row of the batch."""
        watched = False
        if self.recorder:
            self._record(self.recorder, requests, inputs, cache)
            watched = len(self.recorder.activity.launches) <= WATCHED_PASSES
        options |= {self._cache_argument: cache, "use_cache": cache is not None}
        with self.watch if self.watch and watched else nullcontext():
            return self.network(**inputs, **options).logits

    def _record(
        self, recorder: Recorder, requests: Sequence[Request], inputs: dict[str, Any], cache: Any
    ) -> None:
        positions = inputs["position_ids"].cpu()
        new = positions.shape[1]
        real = inputs["attention_mask"][:, -new:].bool().cpu()
        owners = torch.tensor([[request.id] for request in requests]).where(real, -1)
        launch = Launch(
            requests=len(requests),
            rows=positions.numel(),
            decode=cache is not None and cache.get_seq_length() > 0 and new == 1,
            training=self.network.training,
            gradients=torch.is_grad_enabled(),
            prefill=new > 1,
        )
        recorder.launch(launch, torch.stack([owners, positions], -1).flatten(0, 1).numpy())
