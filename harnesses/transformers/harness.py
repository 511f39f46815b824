"""The harness for `engine: transformers`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from certify.protocol import Completion, Job, Lap, Outcome, Progress, Request, Setup, Work
from harnesses.base import TorchHarness
from harnesses.common import platform
from harnesses.common.control import scoring
from harnesses.common.grpo import MasterAdam, clipped_loss
from harnesses.common.readout import OUR_DRAW
from harnesses.common.recorder import Recorder
from harnesses.limits import transformers as limits
from harnesses.precision.side import apply_recipe, sides_agree
from harnesses.precision.storage import requantise
from harnesses.transformers import compat
from harnesses.transformers.caches import PrefixCache, can_rearrange
from harnesses.transformers.decoding import Decoder
from harnesses.transformers.invariant import install
from harnesses.transformers.loading import load_model
from harnesses.transformers.passes import Forward
from harnesses.transformers.precision import stored_views
from harnesses.transformers.routing import watch_routers
from harnesses.transformers.scoring import teacher_force
from harnesses.transformers.timing import time_generation, time_training

STOCK_LOGPROBS = (
    "the model returns logits, which went through Transformers' warpers and PyTorch's "
    "log_softmax: an RL framework's own may round otherwise"
)


class TransformersHarness(TorchHarness):
    capabilities = limits.CAPABILITIES

    def __init__(self, setup: Setup, progress: Progress) -> None:
        compat.check_version()
        super().__init__(setup, progress)
        limits.check_settings(setup)
        limits.check_model(setup)
        self.truncate = compat.warp
        if setup.role == "generation":
            self.unlike_a_job = [OUR_DRAW, "certify's decoding loop stands in for generate()"]
        elif not self.invariant:
            self.unlike_a_job = [STOCK_LOGPROBS]
        self._optimizer: MasterAdam | None = None
        self.prefixes = PrefixCache() if can_rearrange(self.architecture) else None
        if self.prefixes is None:
            # The invariant Mamba layer skips padding, so its rows can be moved, though not cut.
            movable = self.invariant and self.spec.mamba
            lost = {"prefix_cache"} if movable else limits.FULL_ATTENTION_ONLY
            features = self.capabilities.features - lost
            self.capabilities = replace(self.capabilities, features=features)
        if (moe := self.spec.moe) and moe.router == "softmax" and not self.invariant:
            self.substitutions.append("stock Transformers routes in the model's dtype, not float32")

    def load(self, beside: Any = None) -> None:
        config, options = self.setup.config, limits.model_options(self.setup)
        self.trainer = beside
        if beside is not None and sides_agree(self.setup.model):
            self.network, self.operators = beside.network, beside.operators
            self.kernels, self.watch = beside.kernels, beside.watch
        else:
            dtype, model = platform.DTYPES[config.precision.dtype], self.setup.model
            self.network = load_model(model, dtype, self.device, self.progress, **options)
            apply_recipe(self.setup, self.network)
            if self.invariant:
                router = torch.float64 if config.precision.router == "fp64" else torch.float32
                called = install(self.network, self.kernels, config.row_slices, router)
                self.operators = {"logprobs", *called}
        self._views = stored_views(self.network)
        if not self.setup.timed:
            watch_routers(self)

    def generate(self, job: Job) -> Outcome:
        self.network.eval()
        with self.recording(job) as recorder:
            decoder = Decoder(self._forward(recorder), job, self.readout(job), self.prefixes)
            return recorder.outcome(decoder.run(self.progress))

    def score(self, job: Job) -> Outcome:
        self.network.train()
        first_layer, completions = self.network.base_model.layers[0], []
        with self.recording(job) as recorder, scoring(job, first_layer):
            for batch in job.batches():
                completions += self._teacher_force(recorder, batch)[0]
                self.progress(sum(request.new_tokens for request in batch))
        return recorder.outcome(completions)

    def update(self, job: Job, advantages: Sequence[float], old: Sequence[Completion]) -> Outcome:
        self.network.train()
        grpo = self.setup.config.grpo
        completions: list[Completion] = []
        with self.recording(job) as recorder:
            for batch in job.batches():
                results, logprobs = self._teacher_force(recorder, batch)
                part = slice(len(completions), len(completions) + len(batch))
                loss = clipped_loss(logprobs, old[part], advantages[part], grpo.clip)
                (loss / job.tokens).backward()
                completions += results
                self.progress(len(logprobs))
        if self._optimizer is None:
            self._optimizer = MasterAdam(self.network.parameters(), grpo.learning_rate)
        self._optimizer.step()
        requantise(self.network)
        return recorder.outcome(completions)

    def time(self, job: Job) -> dict[Work, Lap]:
        run = time_generation if self.setup.role == "generation" else time_training
        return run(self.network, job, self.head(job))

    def weight_names(self) -> list[str]:
        return list(self._views)

    def read_weight(self, name: str) -> torch.Tensor:
        return self._views[name].read()

    def write_weight(self, name: str, tensor: torch.Tensor) -> None:
        self._views[name].write(tensor)

    def weights_changed(self) -> None:
        if self.prefixes:
            self.prefixes.clear()

    def _teacher_force(
        self, recorder: Recorder, batch: Sequence[Request]
    ) -> tuple[list[Completion], torch.Tensor]:
        job = recorder.job
        return teacher_force(
            self._forward(recorder), batch, self.readout(job), job.schedule.padding
        )

    def _forward(self, recorder: Recorder) -> Forward:
        return Forward(self.network, recorder, self.watch if self.invariant else None)
