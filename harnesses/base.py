"""What the harnesses of all PyTorch engines share."""

import socket
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from certify.core.spec import MoE
from certify.protocol import (
    Harness,
    Job,
    Progress,
    Rank,
    Setup,
    Shown,
    SideFacts,
    Transfer,
    tie_size,
)
from harnesses.common import distributed, platform
from harnesses.common.readout import Readout, Truncate, tensor_digest
from harnesses.common.recorder import Listener, Recorder
from harnesses.common.reductions import ReductionWatch
from harnesses.common.replacements import kernel_sources, load_kernels
from harnesses.common.timing import Head
from harnesses.kernels import Kernels
from harnesses.limits.releases import untested
from harnesses.models.classes import architecture_of, sized_spec
from harnesses.models.synthetic import synthetic_tensor
from harnesses.precision.side import as_both_store, check_recipe, read_back

Named = tuple[str, torch.Tensor]


class Coordinates(NamedTuple):
    """A rank's index along each kind of parallelism."""

    tp: int = 0
    pp: int = 0
    dp: int = 0
    cp: int = 0


class TorchHarness(Harness):
    """An engine adds loading, generating, scoring, and access to its weights by name."""

    network: Any  # This rank's torch.nn.Module, once it is loaded.
    distributions: tuple[str, ...] = ()  # Whose versions the report records.
    quantises = False  # Whether the engine takes a precision file, outside `invariant`.

    def __init__(self, setup: Setup, progress: Progress) -> None:
        super().__init__(setup, progress)
        self.device = platform.choose_device(setup.config.device, setup.rank.slot)
        self.architecture = architecture_of(setup.model)
        self.spec = sized_spec(setup.model)
        self.invariant = setup.side.stack == "invariant"
        # Outside `invariant`, it holds only what the config names.
        self.kernels: Kernels = load_kernels(setup, self.device)
        self.watch = ReductionWatch(self.kernels)
        self.operators: set[str] = set()  # Those that this rank must be seen to call.
        self.substitutions: list[str] = check_recipe(setup, self.device, self.quantises)
        self.unlike_a_job: list[str] = []
        self.truncate: Truncate | None = None  # The engine's own, for outside `invariant`.
        self.settings: dict[str, Any] = {}
        self.collectives: str | None = None
        self.shares_gpus = False
        self.listeners: list[Listener] = []
        self.recorder: Recorder | None = None  # During a job.
        self.trainer: TorchHarness | None = None  # Colocated generation's other side.
        self._calls = self.kernels.calls
        self._bridge: distributed.Bridge | None = None
        self._untied: dict[str, torch.Tensor] = {}

    @abstractmethod
    def weight_names(self) -> list[str]:
        """The parameters and buffers of which this rank holds any part, by checkpoint name."""

    @abstractmethod
    def read_weight(self, name: str) -> torch.Tensor:
        """The whole tensor, as the engine stores it. All ranks that hold it call this together."""

    @abstractmethod
    def write_weight(self, name: str, tensor: torch.Tensor) -> None:
        """Copy this rank's part of the whole tensor into place, without communicating."""

    def write_weights(self, tensors: Iterable[Named]) -> None:
        """A refit's, by name. It must take every one, since other ranks wait for that."""
        for name, tensor in tensors:
            self.write_weight(name, tensor)

    def coordinates(self) -> Coordinates:
        """Once loaded. An engine with several ranks reads them from its own process groups."""
        assert self.setup.rank.count == 1
        return Coordinates()

    def weights_changed(self) -> None:
        """Drop whatever the old weights computed, such as the prefix cache."""

    def asleep(self) -> AbstractContextManager:
        """Around a refit of generation: give the device's memory back, as a colocated job does."""
        return nullcontext()

    def join_ranks(self) -> None:
        rank = self.setup.rank
        backend = distributed.join(rank, self.device)
        self.collectives = backend if rank.count > 1 else None
        self.shares_gpus = distributed.shares_gpus(rank, self.device)
        if self.shares_gpus:
            self.substitutions.append(
                f"{rank.count} ranks share a GPU, so NCCL joins them over sockets, with no NVLink "
                "kernels (symmetric memory, NVLS, custom all-reduce)"
            )

    @contextmanager
    def recording(self, job: Job) -> Iterator[Recorder]:
        self.recorder = Recorder(job, len(self.spec.layers), self.listeners)
        # Sides that share a model share its kernels too, but each counts its own calls.
        others, self.kernels.calls = self.kernels.calls, self._calls
        try:
            yield self.recorder
        finally:
            self.recorder, self.kernels.calls = None, others

    def readout(self, job: Job) -> Readout:
        kernels = self.kernels if self.invariant else None
        return Readout(job.sampling, self.spec.vocab_size, kernels, self.truncate)

    def head(self, job: Job) -> Head:
        """In place of `readout`, for a job that is timed."""
        kernels = self.kernels if self.invariant else None
        return Head(job, self.spec.vocab_size, kernels, self.device)

    def facts(self) -> SideFacts:
        replaced = self.setup.side.kernels
        return SideFacts(
            device=self.device.type,
            device_name=platform.device_name(self.device),
            versions=platform.versions(self.device, *self.distributions),
            substitutions=[*self.substitutions, *untested("transformers", *self.distributions)],
            kernel_sources=kernel_sources(replaced) if self.invariant or replaced else {},
            kernel_calls={
                name: self._calls[name] for name in sorted({*self.operators, *self._calls})
            },
            uncovered_reductions=sorted(self.watch.found) if self.invariant else [],
            location=f"{socket.gethostname()} {self.device}"
            if self.setup.rank.store.startswith("tcp")
            else str(self.device),
            collectives=self.collectives,
            settings=self.settings,
            precision=self.formats(),
            unlike_a_job=self.unlike_a_job,
        )

    def formats(self) -> dict[str, tuple[str, str | None]]:
        return read_back(self.network)

    def shares_model(self) -> bool:
        return self.trainer is not None and self.trainer.network is self.network

    @torch.no_grad()
    def weight_digests(self) -> dict[str, tuple[str, tuple[int, ...], int]]:
        digests = {}
        for name in sorted(self.weight_names()):
            tensor = as_both_store(self.setup.model, name, self.read_weight(name))
            dtype = str(tensor.dtype).removeprefix("torch.")
            digests[name] = dtype, tuple(tensor.shape), tensor_digest(tensor)
            self.progress(0)
        return digests

    @torch.no_grad()
    def refit(self, transfers: Sequence[Transfer], bridge: Rank) -> None:
        """Every rank walks the transfers in the same order, so none waits in a circle."""
        if transfers and self._bridge is None:
            self._bridge = distributed.Bridge(bridge, self.device)
            if self._bridge.backend == "gloo" and bridge.count > 1:
                self.substitutions.append("refits go over gloo instead of NCCL")
        generating = self.setup.role == "generation"
        with self.asleep() if generating else nullcontext():
            self.write_weights(self._transfer(transfers, bridge.index))
        if generating:
            self.weights_changed()

    def _transfer(self, transfers: Sequence[Transfer], me: int) -> Iterator[Named]:
        """Send this rank's tensors, and yield those that it is to write."""
        source = self.trainer or self
        for transfer in transfers:
            assert self._bridge is not None
            sender = transfer.readers[0]
            if me in transfer.readers:
                tensor = source.read_weight(transfer.name)
            if me == sender:
                self._bridge.send(tensor, [rank for rank in transfer.writers if rank != me])
            elif me in transfer.writers:
                dtype = getattr(torch, transfer.dtype)
                tensor = self._bridge.receive(transfer.shape, dtype, sender).to(self.device)
            if me in transfer.writers:
                yield transfer.name, tensor
            self.progress(0)

    @torch.no_grad()
    def reload(self) -> str | None:
        """The new weights are synthetic, so neither side needs the other's memory."""
        seed = (self.setup.model.synthetic_seed or 0) + 1
        kinds = {name: self.read_weight(name).to("meta") for name in sorted(self.weight_names())}

        def tensors() -> Iterator[Named]:
            for name, kind in kinds.items():
                wide = kind.dtype == torch.float32
                values = synthetic_tensor(seed, name, kind.shape, self.device, wide, self.spec)
                yield name, values.to(kind.dtype)
                self.progress(0)

        with self.asleep():
            self.write_weights(tensors())
        self.weights_changed()
        return None

    @torch.no_grad()
    def tie_routers(self, tied: bool) -> None:
        """Make router rows equal in small groups, so that every top-k cuts through a tie."""
        if tied:
            router = f".{self.spec.names.router}."
            names = sorted(name for name in self.weight_names() if router in name)
            self._untied = {name: self.read_weight(name).clone() for name in names}
        for name, weight in self._untied.items():
            size = tie_size(self.spec.blocks(MoE)[0].top_k)
            firsts = torch.arange(len(weight), device=weight.device) // size * size
            self.write_weight(name, weight[firsts] if tied else weight)
        self.weights_changed()

    def trace(self, *arguments: Any) -> Any:
        """Replay a job while hashing each operator's rows."""
        from harnesses.tracing import trace

        return trace(self, *arguments)

    def show(self, job: Job) -> Shown | None:
        from harnesses.tracing.values import show

        return show(self, job) if self.spec.has_blocks else None
