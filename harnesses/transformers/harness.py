"""The harness for `engine: transformers`."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from certify.protocol import (
    Completion,
    Job,
    Lap,
    Outcome,
    Progress,
    Request,
    Setup,
    TracedModule,
    UsageError,
    Work,
)
from harnesses.base import TorchHarness
from harnesses.common import platform
from harnesses.common.control import scoring
from harnesses.common.distributed import rotated
from harnesses.common.grpo import MasterAdam, clipped_loss
from harnesses.common.readout import OUR_DRAW
from harnesses.common.recorder import Recorder
from harnesses.limits import transformers as limits
from harnesses.models.classes import decoder_layers, model_class
from harnesses.precision.side import apply_recipe, sides_agree
from harnesses.precision.storage import requantise
from harnesses.tracing import modules
from harnesses.transformers import adapters, compat
from harnesses.transformers.batches import padded
from harnesses.transformers.caches import PrefixCache, can_rearrange
from harnesses.transformers.decoding import Decoder
from harnesses.transformers.invariant import install
from harnesses.transformers.loading import load_model
from harnesses.transformers.passes import Forward
from harnesses.transformers.precision import stored_views
from harnesses.transformers.routing import watch_routers
from harnesses.transformers.scoring import teacher_force
from harnesses.transformers.tensors import parameter_views, trained_views
from harnesses.transformers.timing import time_generation, time_training

STOCK_LOGPROBS = (
    "the model returns logits, which went through Transformers' warpers and PyTorch's "
    "log_softmax: an RL framework's own may round otherwise"
)
UNTRAINED = "the LoRA adapters are still zero, so they change no weight: set steps=1"


class TransformersHarness(TorchHarness):
    capabilities = limits.CAPABILITIES
    distributions: tuple[str, ...] = ()
    context_group: Any = None  # Of context parallelism.

    def __init__(self, setup: Setup, progress: Progress) -> None:
        compat.check_version()
        super().__init__(setup, progress)
        self._check()
        self.truncate = compat.warp
        if setup.role == "generation":
            self.unlike_a_job = [OUR_DRAW, "certify's decoding loop stands in for generate()"]
        elif not self.invariant:
            self.unlike_a_job = [STOCK_LOGPROBS]
        self._optimizer: Any = None
        self.adapted = setup.config.lora is not None and setup.role == "training"
        if self.adapted:
            self.distributions += ("peft",)
            self.unlike_a_job += [UNTRAINED] * (not setup.config.steps)
        arguments = inspect.signature(model_class(setup.model).forward).parameters
        if setup.role == "generation" and not {"cache", "past_key_values"} & arguments.keys():
            raise UsageError(
                f"{setup.model.name} takes no past_key_values, which certify decodes with. "
                "Set model.name to a model with attention."
            )
        by_position = "position_ids" in arguments and can_rearrange(self.architecture)
        self.prefixes = PrefixCache() if by_position else None
        if self.prefixes is None:
            # An invariant recurrent layer skips padding, so its rows can be moved, though not cut.
            movable = self.invariant and self.spec.recurrent
            lost = {"prefix_cache"} if movable else limits.FULL_ATTENTION_ONLY
            if self.invariant:  # Packing needs no cache.
                lost = lost - {"packing"}
            features = self.capabilities.features - lost
            self.capabilities = replace(self.capabilities, features=features)
        if (moe := self.spec.moe) and moe.router == "softmax" and not self.invariant:
            self.substitutions.append("stock Transformers routes in the model's dtype, not float32")

    def _check(self) -> None:
        limits.check_installed(self.setup)
        limits.check_settings(self.setup)
        limits.check_model(self.setup)

    def load(self, beside: Any = None) -> None:
        config, options = self.setup.config, limits.model_options(self.setup)
        self.trainer = beside
        if beside is not None and sides_agree(self.setup.model):
            self.network, self.operators = beside.network, beside.operators
            self.kernels, self.watch, self.adapted = beside.kernels, beside.watch, beside.adapted
        else:
            dtype, model = platform.DTYPES[config.precision.dtype], self.setup.model
            self.network = load_model(model, dtype, self.device, self.progress, **options)
            apply_recipe(self.setup, self.network)
            if self.adapted:
                adapters.add(self.network, self.setup)
                adapters.initialise(self.network, self.setup, self.device)
            self._install_kernels()
        self._views = self._find_views()
        if not self.setup.timed:
            watch_routers(self)

    def _install_kernels(self) -> None:
        if self.invariant:
            config = self.setup.config
            router = torch.float64 if config.precision.router == "fp64" else torch.float32
            arithmetic = config.row_slices, router, config.expert_slices, self.context_group
            self.operators = {"logprobs", *install(self.network, self.kernels, *arithmetic)}

    def _find_views(self) -> dict[str, Any]:
        if not self.spec.has_blocks:
            return parameter_views(self.network, None, self.device)
        if self.adapted:
            return trained_views(self.network, None, self.device)
        return stored_views(self.network)

    def generate(self, job: Job) -> Outcome:
        self.network.eval()
        with self.recording(job) as recorder:
            decoder = Decoder(self._forward(recorder), job, self.readout(job), self.prefixes)
            return recorder.outcome(decoder.run(self.progress))

    def score(self, job: Job) -> Outcome:
        self.network.train()
        first_layer, completions = decoder_layers(self.network)[0], dict[int, Completion]()
        with self.recording(job) as recorder, scoring(job, first_layer):
            for batch in self._batches(job):
                completions |= self._teacher_force(recorder, batch)[0]
                self.progress(sum(request.new_tokens for request in batch))
        return recorder.outcome([completions[request.id] for request in job.requests])

    @torch.no_grad()
    def module_order(self) -> list[TracedModule]:
        inputs = padded([range(modules.TOKENS)], "right", self.device)
        return modules.module_order(self.network, lambda: Forward(self.network)([], inputs, None))

    def update(self, job: Job, advantages: Sequence[float], old: Sequence[Completion]) -> Outcome:
        self.network.train()
        order = {request.id: index for index, request in enumerate(job.requests)}
        completions: dict[int, Completion] = {}
        with self.recording(job) as recorder:
            for batch in self._batches(job):
                results, logprobs = self._teacher_force(recorder, batch)
                part = [order[request.id] for request in batch]
                before, gains = [old[it] for it in part], [advantages[it] for it in part]
                loss = clipped_loss(logprobs, before, gains, self.setup.config.grpo.clip)
                # Gradients are averaged over the context-parallel ranks, which each have a part.
                (loss * self.setup.side.layout.cp / job.tokens).backward()
                completions |= results
                self.progress(len(logprobs))
        self._step()
        self._views = self._find_views()
        return recorder.outcome([completions[request.id] for request in job.requests])

    def _step(self) -> None:
        if self._optimizer is None:
            rate = self.setup.config.grpo.learning_rate
            self._optimizer = MasterAdam(self.network.parameters(), rate)
        self._optimizer.step()
        requantise(self.network)

    def _batches(self, job: Job) -> list[Sequence[Request]]:
        return replace(job, requests=rotated(job.requests, self.coordinates().dp)).batches()

    def time(self, job: Job) -> dict[Work, Lap]:
        if self.setup.role == "generation":
            return time_generation(self.network, job, self.head(job))
        return time_training(
            Forward(self.network, context_group=self.context_group), job, self.head(job)
        )

    def weight_names(self) -> list[str]:
        return list(self._views)

    def read_weight(self, name: str) -> torch.Tensor:
        return self._holder._views[name].read()

    def write_weight(self, name: str, tensor: torch.Tensor) -> None:
        self._holder._views[name].write(tensor)

    @property
    def _holder(self) -> Any:
        """Views keep what they last merged, so sides that share a model share them too."""
        return self.trainer if self.shares_model() else self

    def weights_changed(self) -> None:
        if self.prefixes:
            self.prefixes.clear()

    def _teacher_force(
        self, recorder: Recorder, batch: Sequence[Request]
    ) -> tuple[dict[int, Completion], torch.Tensor]:
        job, forward = recorder.job, self._forward(recorder)
        results, logprobs = teacher_force(forward, batch, self.readout(job), job.schedule.padding)
        return dict(zip((request.id for request in batch), results, strict=True)), logprobs

    def _forward(self, recorder: Recorder) -> Forward:
        watch = self.watch if self.invariant else None
        return Forward(self.network, recorder, watch, self.context_group)
