"""Every forward pass goes through here, and is recorded as the model receives it."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from certify.protocol import Launch, Request
from harnesses.common.recorder import Recorder
from harnesses.common.reductions import ReductionWatch
from harnesses.transformers import compat
from harnesses.transformers.batches import Inputs

# Watching doubles the cost of a pass, and later decode steps repeat the first one's operators.
WATCHED_PASSES = 2


class Forward:
    """The passes of one job. `watch` is given for the invariant stack alone."""

    def __init__(
        self,
        network: Any,
        recorder: Recorder | None = None,
        watch: ReductionWatch | None = None,
        context_group: Any = None,
    ) -> None:
        self.context_group = context_group
        self.network, self.recorder, self.watch = network, recorder, watch
        self._cache_argument = compat.cache_argument(network)
        self._arguments = inspect.signature(network.forward).parameters
        self._reached: dict[int, int] = {}  # Where each request's last pass ended.

    def __call__(
        self, requests: Sequence[Request], inputs: Inputs, cache: Any, **options: Any
    ) -> torch.Tensor:
        """Return the logits. Each request has one row of the batch, or all are packed into one."""
        watched = False
        if self.recorder:
            self._record(self.recorder, requests, inputs, cache)
            watched = len(self.recorder.activity.launches) <= WATCHED_PASSES
        inputs = {name: self.own_columns(value) for name, value in inputs.items()}
        options |= {self._cache_argument: cache, "use_cache": cache is not None}
        # A model without these arguments would swallow them, or raise.
        kept = 0 if "logits_to_keep" in self._arguments else options.pop("logits_to_keep", 0)
        if "position_ids" not in self._arguments:
            inputs.pop("position_ids", None)
        with self.watch if self.watch and watched else nullcontext(), self._poison(inputs):
            logits = self.network(**inputs, **options).logits
        return logits[:, -kept:] if isinstance(kept, int) else logits[:, kept]

    def own_columns(self, x: torch.Tensor, padding: int = 0) -> torch.Tensor:
        """Those of this context-parallel rank. A position of 0 makes padding its own sequence."""
        if (group := self.context_group) is None:
            return x
        padded = torch.nn.functional.pad(x, (0, -x.shape[1] % group.size()), value=padding)
        return padded.chunk(group.size(), 1)[group.rank()]

    def _poison(self, inputs: Inputs) -> AbstractContextManager:
        """Make padding rows NaN, so that the least leak from them shows.

        Stock attention and every backward pass multiply padding by zero, which NaN would survive.
        """
        padding = ~_real(inputs)[..., None]
        if not self.watch or torch.is_grad_enabled() or not padding.any():
            return nullcontext()
        return self.network.get_input_embeddings().register_forward_hook(
            lambda _module, _inputs, rows: rows.masked_fill(padding, torch.nan)
        )

    def _record(
        self, recorder: Recorder, requests: Sequence[Request], inputs: Inputs, cache: Any
    ) -> None:
        positions, real = inputs["position_ids"].cpu(), _real(inputs).cpu()
        packed = len(positions) < len(requests)
        owners = (positions == 0).cumsum(1) - 1 if packed else torch.arange(len(requests))[:, None]
        owners = owners.expand_as(positions)
        counts = owners[real].bincount()
        starts = positions[real][counts.cumsum(0) - counts]
        cached = cache is not None and int(cache.get_seq_length()) > 0
        launch = Launch(
            requests=len(requests),
            rows=positions.numel(),
            decode=cached and bool(((counts == 1) & (starts > 0)).any()),
            training=self.network.training,
            gradients=torch.is_grad_enabled(),
            prefill=bool((counts > 1).any()),
        )
        events = recorder.activity.events
        events += {  # Adding to a Counter drops the zeros.
            "padding_rows": int((~real).sum()),
            "left_padded_sequences": int((~real[:, 0]).sum()) if cache is None else 0,
            "packed_sequences": len(requests) if packed else 0,
        }
        for request, start, count in zip(requests, starts.tolist(), counts.tolist(), strict=True):
            reached = self._reached.get(request.id, 0)
            if start > reached:
                events["cache_hit_tokens"] += start - reached
            elif start < reached:
                events["preemptions"] += 1
            elif 0 < start < len(request.prompt):
                events["prefill_chunks"] += 1
            self._reached[request.id] = start + count
        ids = torch.tensor([request.id for request in requests])[owners].where(real, -1)
        keys = torch.stack([self.own_columns(ids, -1), self.own_columns(positions)], -1)
        recorder.launch(launch, keys.flatten(0, 1).numpy())


def _real(inputs: Inputs) -> torch.Tensor:
    """Which of the new rows are not padding."""
    ids = inputs["input_ids"]
    return inputs.get("attention_mask", torch.ones_like(ids))[:, -ids.shape[1] :].bool()
