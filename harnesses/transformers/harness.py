"""The harness for `engine: transformers`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from certify.protocol import (
    Capabilities,
    Completion,
    Feature,
    Job,
    Lap,
    Outcome,
    Progress,
    Request,
    Setup,
    UsageError,
    Work,
)
from harnesses import platform
from harnesses.base import TorchHarness
from harnesses.control import planted_difference
from harnesses.grpo import MasterAdam, clipped_loss
from harnesses.models.architecture import check_invariant, expert_count
from harnesses.models.hybrid import is_hybrid
from harnesses.precision.side import apply_recipe, sides_agree
from harnesses.precision.storage import requantise
from harnesses.readout import OUR_DRAW
from harnesses.recorder import Recorder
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

STOCK_OPTIONS = {
    "attn_implementation": ("sdpa", "eager", "flash_attention_2", "flash_attention_3"),
    "experts_implementation": ("grouped_mm", "batched_mm", "eager"),
}
STOCK_LOGPROBS = (
    "the model returns logits, which went through Transformers' warpers and PyTorch's "
    "log_softmax: an RL framework's own may round otherwise"
)
# These need a cache that can be cut at any token, and layers that keep no other state.
FULL_ATTENTION_ONLY: frozenset[Feature] = frozenset(
    {"packing", "arrivals", "chunked_prefill", "prefix_cache", "preemption"}
)


class TransformersHarness(TorchHarness):
    capabilities = Capabilities(
        stacks=("invariant", "stock"),
        dtypes=("bf16", "fp16", "fp32"),
        placements=("dedicated", "colocated"),
        features=FULL_ATTENTION_ONLY | {"batching", "gradients", "left_padding", "tied_routers"},
        recipes=True,
        router_replay=True,
        updates=True,
        timing=True,
    )

    def __init__(self, setup: Setup, progress: Progress) -> None:
        compat.check_version()
        super().__init__(setup, progress)
        self._check_settings()
        self.truncate = compat.warp
        if setup.role == "generation":
            self.unlike_a_job = [OUR_DRAW, "certify's decoding loop stands in for generate()"]
        elif not self.invariant:
            self.unlike_a_job = [STOCK_LOGPROBS]
        self._optimizer: MasterAdam | None = None
        self.prefixes = PrefixCache() if can_rearrange(self.architecture) else None
        if self.prefixes is None:
            # The invariant Mamba layer skips padding, so its rows can be moved, though not cut.
            movable = self.invariant and is_hybrid(self.architecture)
            lost = {"prefix_cache"} if movable else FULL_ATTENTION_ONLY
            features = self.capabilities.features - lost
            self.capabilities = replace(self.capabilities, features=features)
        routes = hasattr(self.architecture, "num_experts_per_tok")
        if routes and not self.invariant and not is_hybrid(self.architecture):
            self.substitutions.append("stock Transformers routes in the model's dtype, not float32")

    def _check_settings(self) -> None:
        role, side = self.setup.role, self.setup.side
        if self.invariant:
            check_invariant(self.architecture)
        elif side.kernels:
            raise UsageError(f"{role}.kernels needs {role}.stack=invariant, not {side.stack}.")
        elif self.setup.config.precision.router == "fp64" and expert_count(self.architecture):
            raise UsageError("Stock Transformers has no float64 router. Use precision.router=fp32.")
        config = self.setup.config
        if config.placement == "colocated" and side.options != config.training.options:
            raise UsageError(
                "With placement=colocated both sides use one Transformers model, so "
                "generation.options would be ignored. Make them equal to training.options."
            )
        if config.expert_slices > 1 and self.invariant:
            raise UsageError(
                "Transformers' experts cannot follow the other side's expert tensor parallelism. "
                "Set layout.etp=1 there."
            )
        for key, value in side.engine_options.items():
            if self.invariant or key not in STOCK_OPTIONS:
                raise UsageError(
                    f"{role}.options.{key} would be ignored. Transformers takes env, and with "
                    f"stack=stock also {' and '.join(STOCK_OPTIONS)}."
                )
            if value not in STOCK_OPTIONS[key]:
                valid = ", ".join(STOCK_OPTIONS[key])
                raise UsageError(f"{role}.options.{key}={value} is not known. Use {valid}.")

    def load(self, beside: Any = None) -> None:
        config, options = self.setup.config, self.setup.side.engine_options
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
        with (
            self.recording(job) as recorder,
            torch.set_grad_enabled(job.schedule.gradients),
            # No backward pass follows, so the autograd graph need keep no activations.
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
            planted_difference(first_layer) if job.control else nullcontext(),
        ):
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
