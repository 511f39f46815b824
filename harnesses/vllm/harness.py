"""The harness for `engine: vllm`. vLLM is imported only once its environment is set."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from certify.protocol import Job, Lap, Outcome, Progress, Setup, UsageError, Work
from harnesses.base import Coordinates, Named, TorchHarness
from harnesses.common.platform import DTYPES
from harnesses.common.probes import RouteLog, WatchedCalls
from harnesses.common.readout import OUR_DRAW
from harnesses.limits import vllm as limits
from harnesses.limits.releases import naming_seams
from harnesses.models.weights import Weights
from harnesses.models.whole import all_tensors
from harnesses.precision.side import refits
from harnesses.precision.storage import requantise
from harnesses.vllm import compat, invariant, settings
from harnesses.vllm.precision import quantise_model

if TYPE_CHECKING:
    from harnesses.vllm.stepping import Stepper

ON_CPU = (
    "vLLM runs on certify's CPU platform, with PyTorch in place of its compiled code: "
    "this certifies no GPU numerics"
)


class VllmHarness(TorchHarness):
    capabilities = limits.CAPABILITIES
    distributions = ("vllm",)

    @naming_seams("vllm")
    def __init__(self, setup: Setup, progress: Progress) -> None:
        if setup.role != "generation":
            raise UsageError("training.engine=vllm cannot train. Use megatron or transformers.")
        limits.check_installed(setup)
        super().__init__(setup, progress)
        self._check_settings()
        settings.set_environment(setup, self.device.type == "cpu")
        self._check_platform()
        if self.invariant:
            router = torch.float64 if setup.config.precision.router == "fp64" else torch.float32
            slices = setup.config.row_slices, setup.config.expert_slices
            self._arithmetic = invariant.Arithmetic(self.kernels, *slices, router)
            self._arithmetic.quantise = partial(quantise_model, setup, self.substitutions)
            invariant.use(self._arithmetic)
        compat.inspect_models_in_process()
        with settings.engine_config(setup) as config:
            compat.skip_foreign_warmup(config)
            self.capabilities = replace(
                self.capabilities,
                features=settings.features(config),
                cache_block=config.cache_config.block_size,
                most_requests=config.scheduler_config.max_num_seqs,
                most_rows=config.scheduler_config.max_num_batched_tokens,
                most_tokens=config.model_config.max_model_len,
                updates=self.spec.has_blocks,  # A refit is checked by the tensors' names.
            )
        if "graphs" in self.capabilities.features:
            limits.check_graphs(setup)
        chosen = settings.defaults(setup).keys() - setup.side.options.keys()
        self.unlike_a_job = [
            OUR_DRAW,
            "certify steps the engine in each rank's process, without vLLM's executors or server",
            f"certify's defaults stand in for vLLM's: {', '.join(sorted(chosen))}",
        ]
        self._stepper: Stepper | None = None
        self._routes: RouteLog | None = None
        self._watched: list[WatchedCalls] = []

    def _check_settings(self) -> None:
        limits.check_settings(self.setup)
        limits.check_model(self.setup)
        if self.spec.moe and not self.invariant:
            self.substitutions.append("vLLM's own router scores in its own dtype, not float32")
        if self.device.type == "cpu":
            limits.check_cpu(self.setup)
            self.substitutions.append(ON_CPU)

    def _check_platform(self) -> None:
        try:
            from vllm.platforms import current_platform
        except (ImportError, OSError) as error:
            raise UsageError(f"vLLM does not load: {error}. Install it again.") from None
        if self.device.type == "cpu" and type(current_platform).__name__ != "TorchCpuPlatform":
            raise UsageError(
                "vLLM did not load certify's CPU platform. Install certify with pip, and leave "
                "VLLM_PLUGINS and VLLM_TARGET_DEVICE unset."
            )

    @naming_seams("vllm")
    def load(self, beside: Any = None) -> None:
        from vllm.v1.engine.llm_engine import LLMEngine
        from vllm.v1.executor.abstract import Executor

        from harnesses.vllm import timing, weights

        if self.setup.rank.count > 1:
            self.join_ranks()
        with settings.engine_config(self.setup) as config:
            if self.shares_gpus:
                settings.do_without_peers(config)
            config.device_config.device = self.device  # A lone rank's executor takes its index.
            weights.load_with(partial(self._fill, config.scheduler_config.max_num_batched_tokens))
            self.engine = LLMEngine(config, Executor.get_class(config), log_stats=False)
        self._pieces = weights.find_pieces(self.network, self.spec) if self.spec.has_blocks else {}
        self._internals = compat.internals_of(self.engine)
        if self.setup.timed:
            self._timer = timing.Timer(self.engine, self._internals, self.device)
        else:
            self._internals.before_each_pass(lambda upcoming: self._step().before_pass(upcoming))
            self._internals.after_each_pass(self._record_routes)
            if sampler := self._internals.sampler:
                sampler.instead_of_drawing(lambda *logits: self._step().draw(*logits))
        if self.invariant:
            self.operators = self._arithmetic.operators
        self.settings = settings.effective(self.setup, config) | compat.backends(self.network)
        if self._pieces and refits(self.setup) and (reason := self._why_no_refit()):
            raise UsageError(reason)

    def _fill(self, most_rows: int, network: Any) -> None:
        """vLLM has built the model. It runs and captures it as soon as this returns."""
        from harnesses.vllm.weights import find_pieces

        self.network, source = network, Weights(self.setup.model)

        def tensors() -> Iterator[Named]:
            for name, piece in find_pieces(network, self.spec).items():
                yield name, source.load(name, piece.shape, self.device)
                self.progress(0)

        known = self.spec.has_blocks
        compat.load_weights(network, tensors() if known else all_tensors(self.setup.model).items())
        if self.setup.timed:
            return
        if moe := self.spec.moe:
            self._routes = RouteLog(compat.routers(network), most_rows, moe.top_k, self.device)
        if self.invariant:
            parts = network, getattr(network, "logits_processor", None)
            self._watched = [WatchedCalls(part, self.watch) for part in parts if part is not None]

    def _why_no_refit(self) -> str | None:
        backend = self.settings.get("moe_backend", "TRITON")
        if backend not in ("TRITON", "CPU"):
            return (
                f"vLLM's {backend} experts rearrange their weights after loading, so a refit "
                "cannot write them in place. Set generation.options.moe_backend=triton."
            )
        if any(map(compat.derives_weights, self.network.modules())):
            return (
                "vLLM's latent attention derives weights after loading, which a refit would leave "
                "stale. Set generation.options.env.VLLM_MLA_DISABLE=1, or use stack=invariant."
            )
        if self.spec.mamba and not self.invariant:
            return (
                "vLLM's own Mamba layer keeps -exp(A_log), from which a refit cannot be checked. "
                "Use generation.stack=invariant."
            )
        plan = self.setup.model.fp8.get("generation")
        if plan and plan.stored and not refits(self.setup):
            return "vLLM refits MXFP8 storage through a BF16 copy, which it keeps only with steps"
        return None

    @naming_seams("vllm")
    def generate(self, job: Job) -> Outcome:
        from harnesses.vllm.prompts import PromptStepper
        from harnesses.vllm.stepping import Stepper

        kind = PromptStepper if job.schedule.prompt_logprobs else Stepper
        for watched in self._watched:
            watched.rearm()
        with self.recording(job) as recorder:
            self._stepper = kind(self.engine, self._internals, recorder)
            return recorder.outcome(self._stepper.run(self.progress))

    @naming_seams("vllm")
    def time(self, job: Job) -> dict[Work, Lap]:
        return self._timer.run(job)

    def score(self, job: Job) -> Outcome:
        raise NotImplementedError("vLLM is no trainer")

    def coordinates(self) -> Coordinates:
        from vllm.distributed import get_pp_group, get_tp_group

        return Coordinates(get_tp_group().rank_in_group, get_pp_group().rank_in_group)

    def weight_names(self) -> list[str]:
        return list(self._pieces)

    def read_weight(self, name: str) -> torch.Tensor:
        whole = self._pieces[name].whole()
        if name.endswith(".A_log"):  # vLLM's own delta rule widens it, which changes no value.
            narrow = whole.to(DTYPES[self.setup.config.precision.dtype])
            return narrow if torch.equal(narrow.to(whole.dtype), whole) else whole
        return whole

    def write_weight(self, name: str, tensor: torch.Tensor) -> None:
        self.network.load_weights([(name, tensor)])

    def write_weights(self, tensors: Iterable[Named]) -> None:
        """In one call, since each indexes the model's parameters and experts anew."""
        if type(self).write_weight is VllmHarness.write_weight:
            self.network.load_weights(tensors)
        else:  # A subclass's own way of writing is what the run must test.
            super().write_weights(tensors)

    def reload(self) -> str | None:
        return self._why_no_refit() or super().reload()

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """Level 2 discards the weights, and they wake before the cache does."""
        if not self.settings["enable_sleep_mode"]:
            yield
            return
        self.engine.sleep(level=2)
        self.engine.wake_up(["weights"])
        yield
        self.engine.wake_up(["kv_cache"])

    def weights_changed(self) -> None:
        from harnesses.vllm.stepping import drop_prefix_cache

        requantise(self.network)
        drop_prefix_cache(self.engine)

    def _step(self) -> "Stepper":
        assert self._stepper is not None
        return self._stepper

    def _record_routes(self) -> None:
        if self._routes and self.recorder:
            self._routes.record(self.recorder)
            if self.setup.config.router_replay and (self._routes.choices[:, 0] < 0).any():
                raise UsageError(
                    "vLLM's experts route inside their kernel here, and show no choice to replay. "
                    "Unset router_replay, or use generation.stack=invariant."
                )
