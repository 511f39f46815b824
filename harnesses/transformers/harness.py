"""The harness for `engine: transformers`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from certify.protocol import (
    Activity,
    Capabilities,
    Harness,
    Job,
    Launch,
    Outcome,
    Progress,
    Setup,
    SideFacts,
    UsageError,
)
from harnesses import platform
from harnesses.control import planted_difference
from harnesses.models.architecture import check_invariant, read_architecture
from harnesses.readout import Readout
from harnesses.reductions import ReductionWatch
from harnesses.replacements import kernel_calls, kernel_sources, load_kernels
from harnesses.transformers import compat
from harnesses.transformers.decoding import decode
from harnesses.transformers.invariant import install
from harnesses.transformers.loading import load_model
from harnesses.transformers.scoring import teacher_force

STOCK_OPTIONS = {
    "attn_implementation": ("sdpa", "eager", "flash_attention_2", "flash_attention_3"),
    "experts_implementation": ("grouped_mm", "batched_mm", "eager"),
}
# Watching doubles the cost of a pass, and later decode steps repeat the first one's operators.
WATCHED_PASSES = 2


class TransformersHarness(Harness):
    capabilities = Capabilities(
        stacks=("invariant", "stock"),
        dtypes=("bf16", "fp16", "fp32"),
        features=frozenset({"batching", "gradients"}),
    )

    def __init__(self, setup: Setup, progress: Progress) -> None:
        super().__init__(setup, progress)
        compat.check_version()
        self.device = platform.choose_device(setup.config.device)
        self.architecture = read_architecture(setup.model)
        self.kernels = load_kernels(setup, self.device) if setup.side.stack == "invariant" else None
        self.watch = ReductionWatch(self.kernels) if self.kernels else None
        self.operators = {"logprobs"}
        self._check_settings()

    def _check_settings(self) -> None:
        role, side = self.setup.role, self.setup.side
        if self.kernels:
            check_invariant(self.architecture)
        elif side.kernels:
            raise UsageError(f"{role}.kernels needs {role}.stack=invariant, not {side.stack}.")
        elif self.setup.config.precision.router == "fp64":
            raise UsageError("Stock Transformers has no float64 router. Use precision.router=fp32.")
        for key, value in side.engine_options.items():
            if self.kernels or key not in STOCK_OPTIONS:
                raise UsageError(
                    f"{role}.options.{key} would be ignored. Transformers takes env, and with "
                    f"stack=stock also {' and '.join(STOCK_OPTIONS)}."
                )
            if value not in STOCK_OPTIONS[key]:
                valid = ", ".join(STOCK_OPTIONS[key])
                raise UsageError(f"{role}.options.{key}={value} is not known. Use {valid}.")

    def load(self) -> None:
        config, options = self.setup.config, self.setup.side.engine_options
        dtype = platform.DTYPES[config.precision.dtype]
        self.network = load_model(self.setup.model, dtype, self.device, self.progress, **options)
        if self.kernels:
            router = torch.float64 if config.precision.router == "fp64" else torch.float32
            self.operators |= install(self.network, self.kernels, config.row_slices, router)

    def generate(self, job: Job) -> Outcome:
        self.network.eval()
        readout = Readout(job.sampling, self.architecture.vocab_size, self.kernels)
        completions = []
        with self._observed() as activity:
            for batch in job.batches():
                completions += decode(self.network, batch, readout, self.progress)
        return Outcome(completions, activity)

    def score(self, job: Job) -> Outcome:
        self.network.train()
        readout = Readout(job.sampling, self.architecture.vocab_size, self.kernels)
        completions = []
        with self._observed() as activity, ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(job.schedule.gradients))
            if job.control:
                stack.enter_context(planted_difference(self.network.base_model.layers[0]))
            for batch in job.batches():
                completions += teacher_force(self.network, batch, readout)
                self.progress(sum(request.new_tokens for request in batch))
        return Outcome(completions, activity)

    def facts(self) -> SideFacts:
        kernels, substitutions = self.kernels, []
        if not kernels and hasattr(self.architecture, "num_experts_per_tok"):
            substitutions.append("stock Transformers routes in the model's dtype, not in float32")
        return SideFacts(
            device=self.device.type,
            device_name=platform.device_name(self.device),
            versions=platform.versions(self.device),
            substitutions=substitutions,
            kernel_sources=kernel_sources(self.setup.side.kernels) if kernels else {},
            kernel_calls=kernel_calls(kernels, self.operators) if kernels else {},
            uncovered_reductions=sorted(self.watch.found) if self.watch else [],
        )

    @contextmanager
    def _observed(self) -> Iterator[Activity]:
        """Record each forward pass as the model itself receives it."""
        activity, watching = Activity(), ExitStack()

        def before(network: Any, args: Any, inputs: dict[str, Any]) -> None:
            ids, cache = inputs["input_ids"], compat.cache_of(inputs)
            launch = Launch(
                requests=len(ids),
                rows=ids.numel(),
                decode=cache is not None and cache.get_seq_length() > 0 and ids.shape[1] == 1,
                training=network.training,
                gradients=torch.is_grad_enabled(),
            )
            activity.launches.append(launch)
            if self.watch and len(activity.launches) <= WATCHED_PASSES:
                watching.enter_context(self.watch)

        with (
            self.network.register_forward_pre_hook(before, with_kwargs=True),
            self.network.register_forward_hook(lambda *_: watching.close(), always_call=True),
        ):
            yield activity
