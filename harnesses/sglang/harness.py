"""The harness for `engine: sglang`. SGLang is imported only once its environment is set."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from certify.protocol import Job, Outcome, Progress, Setup, UsageError
from harnesses.base import Coordinates, TorchHarness
from harnesses.common.pieces import Piece, PieceFinder
from harnesses.common.probes import RouteLog, WatchedCalls
from harnesses.common.readout import OUR_DRAW
from harnesses.limits import sglang as limits
from harnesses.models.weights import Weights
from harnesses.sglang import compat, settings

if TYPE_CHECKING:
    from harnesses.sglang.stepping import Stepper

ON_CPU = "SGLang runs on its CPU engine: this certifies no GPU numerics"
UNCOMPILED = "SGLang runs without sglang-kernel, its package of compiled kernels"
UNLIKE_A_JOB = (
    OUR_DRAW,
    "certify runs SGLang's scheduler in each rank's process, without its tokenizer or server",
    "SGLang's logprobs leave out top-k and top-p, so certify computes those that have them, and "
    "any other kind that SGLang did not return, from its logits",
)


class SglangHarness(TorchHarness):
    capabilities = limits.CAPABILITIES
    distributions = ("sglang", "sglang-kernel")

    def __init__(self, setup: Setup, progress: Progress) -> None:
        if setup.role != "generation":
            raise UsageError("training.engine=sglang cannot train. Use megatron or transformers.")
        limits.check_installed(setup)
        super().__init__(setup, progress)
        self._check_settings()
        with tempfile.TemporaryDirectory(prefix="certify-sglang-") as folder:
            settings.set_environment(setup, self.device.type == "cpu", Path(folder))
            self._import_sglang()
            resolved = settings.server_args(setup, self.device.type, Path(folder)).resolved_dict()
        rows = resolved["chunked_prefill_size"], resolved["max_prefill_tokens"]
        context = resolved["context_length"] or self.spec.context
        self.capabilities = replace(
            self.capabilities,
            features=settings.features(resolved),
            cache_block=resolved["page_size"],
            most_requests=resolved["max_running_requests"],
            most_rows=min(count for count in rows if count > 0),
            most_tokens=min(context, resolved["max_total_tokens"] or context) - settings.RESERVED,
        )
        self.settings = settings.effective(setup, resolved)
        chosen = ", ".join(sorted(settings.defaults(setup).keys() - setup.side.options.keys()))
        self.unlike_a_job = [*UNLIKE_A_JOB, f"certify's defaults stand in for SGLang's: {chosen}"]
        self._stepper: Stepper | None = None
        self._routes: RouteLog | None = None
        self._watched: WatchedCalls | None = None

    def _check_settings(self) -> None:
        limits.check_settings(self.setup)
        limits.check_model(self.setup)
        if self.spec.moe and not self.invariant:
            self.substitutions.append("SGLang's own router scores in its own dtype, not float32")
        if self.device.type == "cpu":
            limits.check_cpu(self.setup)
            self.substitutions.append(ON_CPU)
        if not any(metadata.distributions(name="sglang-kernel")):
            self.substitutions.append(UNCOMPILED)

    def _import_sglang(self) -> None:
        try:
            from sglang.srt.plugins import load_plugins

            from harnesses.sglang import invariant, stepping  # noqa: F401
        except (ImportError, OSError) as error:
            raise UsageError(f"SGLang does not load: {error}. See docs/sglang.md.") from None
        load_plugins()  # The user's own.
        if self.invariant:
            config = self.setup.config
            router = torch.float64 if config.precision.router == "fp64" else torch.float32
            slices = config.row_slices, config.expert_slices
            self._arithmetic = invariant.Arithmetic(self.kernels, *slices, router)
            invariant.use(self._arithmetic)

    def load(self, beside: Any = None) -> None:
        from harnesses.sglang.scheduler import Engine

        self.join_ranks()  # A lone rank too: SGLang's own rendezvous listens on every interface.
        own = {}
        if self.device.type == "cpu":
            compat.keep_nccl_off()
            compat.keep_sizes_on_a_cpu()
        if self.device.type == "cpu" or self.shares_gpus:
            own["disable_custom_all_reduce"] = True  # It maps its peers' memory.
            os.environ["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
        rank, threads = self.setup.rank.index, torch.get_num_threads()
        with (
            tempfile.TemporaryDirectory(prefix="certify-sglang-") as folder,
            compat.patched(tempfile, "tempdir", folder),  # For the files of its idle sockets.
            compat.instead_of_random_weights(self._fill),
        ):
            arguments = settings.server_args(self.setup, self.device.type, Path(folder), **own)
            self.engine = Engine(arguments, rank, self.device.index or 0)
        torch.set_num_threads(threads)
        self._pieces = self._find_pieces()
        self.engine.around_each_pass(lambda it: self._step().before_pass(it), self._record_routes)
        self.engine.instead_of_drawing(lambda logits: self._step().draw(logits))
        self.engine.on_prompt_logits(lambda *chunk: self._step().see_prompt_logits(*chunk))
        if self.invariant:
            self.operators = self._arithmetic.operators

    def _fill(self, network: Any) -> None:
        """SGLang has built the model. It runs and captures it before `load` goes on."""
        self.network, source = network, Weights(self.setup.model)

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for name, piece in self._find_pieces().items():
                yield name, source.load(name, piece.shape, self.device)
                self.progress(0)

        network.load_weights(tensors())
        kinds = {path: (compat.module_kind(it), it) for path, it in network.named_modules()}
        if self.setup.rank.count == 1 or (self.invariant and self.setup.rank.index == 0):
            for kind, module in kinds.values():
                if kind in ("row_parallel_linear", "mixture"):
                    module.whole_sum = True  # See `sites`.
        if moe := self.spec.moe:
            routers = {
                path: partial(compat.on_routing, block)
                for path, (kind, block) in kinds.items()
                if kind == "mixture"
            }
            can = self.capabilities
            rows = max(it or 0 for it in (can.most_rows, can.most_tokens, can.most_requests))
            self._routes = RouteLog(routers, 2 * rows, moe.top_k, self.device)  # And for padding.
        if self.invariant:
            self._watched = WatchedCalls(network.model, self.watch)

    def _find_pieces(self) -> dict[str, Piece]:
        finder = PieceFinder(self.spec, compat.tp_group(), compat.module_kind, compat.local_experts)
        return finder.find(self.network)

    def generate(self, job: Job) -> Outcome:
        from harnesses.sglang.stepping import Stepper

        longest = max(request.positions.stop for request in job.requests)
        if longest > (limit := self.capabilities.most_tokens or longest):
            raise UsageError(
                f"The suite has a sequence of {longest:,} tokens, but SGLang takes {limit:,}. "
                "Raise generation.options.context_length, or use shorter prompts."
            )
        if self._watched:
            self._watched.rearm()
        with self.recording(job) as recorder:
            self._stepper = Stepper(self.engine, recorder, self.readout(job), self.progress)
            return recorder.outcome(self._stepper.run(answers=self.setup.rank.index == 0))

    def score(self, job: Job) -> Outcome:
        raise NotImplementedError("SGLang is no trainer")

    def coordinates(self) -> Coordinates:
        return Coordinates(tp=compat.tp_group().rank_in_group)

    def weight_names(self) -> list[str]:
        return list(self._pieces)

    def read_weight(self, name: str) -> torch.Tensor:
        return self._pieces[name].whole()

    def write_weight(self, name: str, tensor: torch.Tensor) -> None:
        self.engine.write_weight(name, tensor)

    def asleep(self) -> AbstractContextManager:
        return self.engine.updating_weights()

    def weights_changed(self) -> None:
        self.engine.drop_prefix_cache()

    def _step(self) -> "Stepper":
        assert self._stepper is not None
        return self._stepper

    def _record_routes(self) -> None:
        if self._routes and self.recorder:
            self._routes.record(self.recorder)
