"""The harness for `engine: megatron`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from megatron.core.inference.config import InferenceConfig
from megatron.core.inference.utils import InferenceMode

from certify.protocol import (
    Completion,
    Feature,
    Job,
    Lap,
    Outcome,
    Progress,
    Setup,
    UsageError,
    Work,
)
from harnesses.base import Coordinates, TorchHarness
from harnesses.common.control import scoring
from harnesses.limits import megatron as limits
from harnesses.limits.releases import naming_seams
from harnesses.megatron import fp8, sampling
from harnesses.megatron.attention import use_attention
from harnesses.megatron.building import build_network
from harnesses.megatron.compat import devices, engine, layers
from harnesses.megatron.compat.fp8 import convert_for_inference
from harnesses.megatron.generation import Generation
from harnesses.megatron.groups import make_groups
from harnesses.megatron.hybrid import check_own_kernels, state_config
from harnesses.megatron.invariant import install
from harnesses.megatron.passes import Passes
from harnesses.megatron.placement import colocate
from harnesses.megatron.reuse import reusing
from harnesses.megatron.routing import Routers
from harnesses.megatron.scope import unlike_a_job
from harnesses.megatron.scoring import Scoring
from harnesses.megatron.settings import resolve
from harnesses.megatron.timing import time_generation, time_training
from harnesses.megatron.training import Trainer
from harnesses.megatron.weights import placements
from harnesses.models.weights import Weights
from harnesses.precision.side import apply_recipe
from harnesses.precision.storage import requantise

ALIGNMENT = 64  # Megatron's invariant and FP8 kernels want token counts in multiples of this.
FLASH_ATTENTION = ("flash-attn", "flash-attn-3", "flash-attn-4")


class MegatronHarness(TorchHarness):
    distributions = (
        "megatron-core",
        "transformer-engine",
        *FLASH_ATTENTION,
        "mamba-ssm",
        "causal-conv1d",
    )
    quantises = True
    capabilities = limits.CAPABILITIES

    @naming_seams("megatron-core")
    def __init__(self, setup: Setup, progress: Progress) -> None:
        limits.check_installed(setup)
        super().__init__(setup, progress)
        limits.check_settings(setup)
        limits.check_model(setup)
        if self.spec.mamba and not self.invariant:
            check_own_kernels(setup, self.device)
        self.chosen = resolve(setup, self.device)
        self._sharing, self._model_settings = colocate(setup, self.device)
        self.settings = self.chosen.as_json() | fp8.model_settings(setup)
        self.unlike_a_job = unlike_a_job(setup, self.chosen)
        self.truncate = sampling.truncate if sampling.HAS_FILTERS else None
        self.capabilities = replace(
            self.capabilities,
            features=self._features(),
            cache_block=self.settings.get("block_size_tokens", 1),
            most_requests=self.settings.get("max_requests"),
            most_rows=self.settings.get("max_tokens"),
            most_tokens=self.settings.get("max_sequence_length"),
            top_k_with_top_p=limits.capabilities(setup).top_k_with_top_p,
        )
        self._engine: Any = None
        if setup.side.stack == "stock" and not (layers.HAVE_TE and self.device.type == "cuda"):
            self.substitutions.append("Megatron's local layers stand in for Transformer Engine's")

    def _features(self) -> frozenset[Feature]:
        settings = self.settings
        features: dict[Feature, Any] = {"batching": True, "tied_routers": True}
        if self.setup.role == "generation":
            features |= {
                "arrivals": True,
                "stopping": True,
                "preemption": not settings.get("paused_buffer_size_gb"),
                "chunked_prefill": settings["enable_chunked_prefill"],
                "prefix_cache": settings["enable_prefix_caching"] and not self.spec.mamba,
                "graphs": self.chosen.graphs,
            }
        else:
            packs = self._own_attention or settings["transformer_impl"] != "local"
            packs &= settings.get("use_mamba_mem_eff_path", True) or not self.spec.mamba
            features |= {"gradients": True, "packing": packs}
        return frozenset(feature for feature, on in features.items() if on)

    @property
    def _own_attention(self) -> bool:
        return self.invariant or "attention" in self.setup.side.kernels

    @naming_seams("megatron-core")
    def load(self, beside: Any = None) -> None:
        self.join_ranks()
        if self.device.type == "cpu":
            self.substitutions.append(devices.ON_CPU)
        self._check_peers()
        self.trainer = beside
        if beside is not None and self._sharing:
            self.network, self.routers, self.placed = beside.network, beside.routers, beside.placed
            self.kernels, self.watch = beside.kernels, beside.watch
            self.operators = beside.operators | ({"logprobs"} if self.invariant else set())
            return
        # Transformer Engine keeps what a backward pass needs of an FP8 weight only with gradients.
        with devices.stand_ins(self.device), torch.set_grad_enabled(self.setup.role == "training"):
            config = self._model_settings.build_model()
            groups = make_groups(self.setup)
            self.network = build_network(self.setup, config, groups, self.device)
        self._install_kernels()
        apply_recipe(self.setup, self.network)
        self.routers = Routers(self.network, self.invariant, observed=not self.setup.timed)
        self.placed = fp8.by_storage(self.network, placements(self.network, self.spec))
        weights = Weights(self.setup.model)
        for name, placement in self.placed.items():
            placement.write(weights.load(name, placement.shape, self.device))
            self.progress(0)
        if fp8.asked(self.setup) and config.transformer_impl == "inference_optimized":
            convert_for_inference(self.network)

    def _check_peers(self) -> None:
        layout, dispatcher = self.setup.side.layout, "inference_moe_token_dispatcher_type"
        spread = self.setup.role == "generation" and layout.ep * layout.etp > 1
        if self.shares_gpus and spread and self.settings[dispatcher] == "nvls":
            raise UsageError(
                "Megatron's NVLS dispatcher, which stack=native needs for expert parallelism, "
                "takes a GPU for each rank, joined by NVLink. These ranks share one. Set "
                "generation.layout.ep=1, or use stack=invariant."
            )

    def _install_kernels(self) -> None:
        if self.invariant:
            slices = self.setup.config.row_slices, self.setup.config.expert_slices
            self.operators = install(self.network, self.architecture, self.kernels, *slices)
            if self.network.post_process or self.setup.role == "generation":
                self.operators.add("logprobs")
        elif self._own_attention:
            layers.waive_flash_attention()
            self.operators = {"attention"}
            for layer in self.network.decoder.layers:
                if hasattr(getattr(layer, "self_attention", None), "core_attention"):
                    use_attention(layer.self_attention, self.kernels)

    @naming_seams("megatron-core")
    def generate(self, job: Job) -> Outcome:
        self.network.eval()
        with self._running(job) as passes, InferenceMode.active(), torch.no_grad():
            if self._engine is None:
                self._engine = self._start_engine()
            completions = Generation(self._engine, passes, self.device, not self.invariant).run()
        return passes.recorder.outcome(completions)

    def _start_engine(self) -> Any:
        groups = self.network.pg_collection
        states = {"mamba_inference_state_config": state_config(self.network)}
        config = self.chosen.build("inference", InferenceConfig, pg_collection=groups, **states)
        if self.chosen.graphs:
            self.routers.prepare_graphs(config.max_tokens)
            # Graphs hold the parameters' addresses, and the distributed optimizer moves them.
            training: Any = self.trainer
            if self._sharing and training.settings["use_distributed_optimizer"]:
                training.prepare_updates()
        watch = self.watch if self.invariant else nullcontext()
        return engine.start(self.network, config, self.invariant, watch)

    @naming_seams("megatron-core")
    def score(self, job: Job) -> Outcome:
        first_layer = self.network.decoder.layers[0] if self.network.pre_process else None
        with self._running(job) as passes, reusing(), scoring(job, first_layer):
            completions = self._scoring(passes).run(self.network)
        return passes.recorder.outcome(completions)

    @naming_seams("megatron-core")
    def update(self, job: Job, advantages: Sequence[float], old: Sequence[Completion]) -> Outcome:
        with self._running(job) as passes, torch.enable_grad():
            completions = self.optimization.step(self._scoring(passes), advantages, old)
        if self.optimization.gathers_late:
            # No forced gather, which would hide a weight that is read past the wrapper's hooks.
            self.score(replace(job, requests=job.requests[:1], replay=None))
        requantise(self.network)
        return passes.recorder.outcome(completions)

    def time(self, job: Job) -> dict[Work, Lap]:
        self.network.train(self.setup.role == "training")
        if self.network.training:
            with devices.stand_ins(self.device), torch.enable_grad():
                return time_training(self.network, job, self.head(job), self._alignment)
        with devices.stand_ins(self.device), InferenceMode.active(), torch.no_grad():
            if self._engine is None:
                self._engine = self._start_engine()
            return time_generation(self._engine, job, self.head(job))

    def prepare_updates(self) -> None:
        config = self.setup.config
        if config.steps or config.suite == "full":
            with torch.enable_grad():
                self.optimization  # noqa: B018

    @cached_property
    def optimization(self) -> Trainer:
        grpo = self.setup.config.grpo
        return Trainer(self.network, self.chosen, grpo.learning_rate, grpo.clip)

    def formats(self) -> dict[str, tuple[str, str | None]]:
        return super().formats() | (fp8.read_back(self.network) if fp8.asked(self.setup) else {})

    def coordinates(self) -> Coordinates:
        groups = self.network.pg_collection
        return Coordinates(groups.tp.rank(), groups.pp.rank(), groups.dp.rank(), groups.cp.rank())

    def weight_names(self) -> list[str]:
        return list(self.placed)

    def read_weight(self, name: str) -> torch.Tensor:
        return self.placed[name].read()

    def write_weight(self, name: str, tensor: torch.Tensor) -> None:
        self.placed[name].write(tensor)

    def weights_changed(self) -> None:
        """As Megatron's own refit does. Mamba layers and FP8 linears keep copies of weights."""
        for module in self.network.modules():
            layers.refresh_copies(module)
        self.network.set_is_first_microbatch()
        if self._engine is not None:
            with devices.stand_ins(self.device):
                self._engine.reset()

    @contextmanager
    def asleep(self) -> Iterator[None]:
        if self._engine is None:
            yield
            return
        with devices.stand_ins(self.device), InferenceMode.active():
            self._engine.suspend()
            yield
            self._engine.resume()

    def _scoring(self, passes: Passes) -> Scoring:
        # That walks every expert's modules. Colocated generation changes the modes of some.
        if not self.network.training or self.setup.config.placement == "colocated":
            self.network.train()
        return Scoring(self.network, passes, self._alignment, self.device)

    @property
    def _alignment(self) -> int:
        side = self.setup.side
        alignment = side.layout.tp if side.layout.sequence_parallel else 1
        return alignment * (ALIGNMENT if side.stack == "native" or fp8.asked(self.setup) else 1)

    @contextmanager
    def _running(self, job: Job) -> Iterator[Passes]:
        with devices.stand_ins(self.device), self.recording(job) as recorder:
            watch = self.watch if self.invariant else None
            yield Passes(recorder, self.readout(job), self.routers, watch, self.progress)
