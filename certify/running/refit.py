"""Send new weights to generation, and compare every tensor on every rank of both sides."""

from collections import defaultdict
from dataclasses import dataclass

from certify.protocol import Harness, Rank, Transfer
from certify.report.schema import Refit
from certify.running.ranks import Ranks
from certify.running.sides import Sides

Digest = tuple[str, tuple[int, ...], int]  # The dtype, shape and hash.


@dataclass(frozen=True)
class Holdings:
    """For each tensor of one side, the ranks that hold it and what each of them reads."""

    tensors: dict[str, dict[int, Digest]]

    @classmethod
    def read(cls, side: Ranks[Harness]) -> "Holdings":
        tensors: dict[str, dict[int, Digest]] = defaultdict(dict)
        for rank, digests in enumerate(side.call(Harness.weight_digests)):
            for name, digest in digests.items():
                tensors[name][rank] = digest
        return cls(dict(tensors))

    def versions(self, name: str) -> set[Digest | None]:
        return set(self.tensors[name].values()) if name in self.tensors else {None}

    def moved_from(self, before: "Holdings") -> int:
        return sum(before.versions(name) != self.versions(name) for name in before.tensors)


def compare(trained: Holdings, served: Holdings, step: int, moved: int, shared: bool) -> Refit:
    names = sorted(trained.tensors.keys() | served.tensors.keys())
    differing = [it for it in names if len(trained.versions(it) | served.versions(it)) > 1]
    return Refit(step=step, tensors=len(names), moved=moved, differing=differing, shared=shared)


class Refitter:
    def __init__(self, sides: Sides) -> None:
        self.sides = sides
        self.trainer, self.generator = sides.use("training"), sides.use("generation")
        self.shared = sides.colocated and all(self.generator.call(Harness.shares_model))
        self.trained = Holdings.read(self.trainer)
        self.served = self._read_generation()

    def compare(self, step: int, moved: int = 0) -> Refit:
        return compare(self.trained, self.served, step, moved, self.shared)

    def refit(self, step: int) -> Refit:
        before, self.trained = self.trained, Holdings.read(self.trainer)
        self._transfer()
        self.served = self._read_generation()
        return self.compare(step, self.trained.moved_from(before))

    def _read_generation(self) -> Holdings:
        return self.trained if self.shared else Holdings.read(self.generator)

    def _transfer(self) -> None:
        """Dedicated generation's ranks follow training's in the bridge. Colocated ones are them."""
        senders = [] if self.sides.colocated else self.trainer.workers
        common = [] if self.shared else self.trained.tensors.keys() & self.served.tensors.keys()
        transfers = []
        for name in sorted(common):
            holders = self.trained.tensors[name]
            dtype, shape, _ = holders[min(holders)]
            writers = tuple(len(senders) + rank for rank in self.served.tensors[name])
            transfers.append(Transfer(name, dtype, shape, tuple(holders), writers))
        workers = senders + self.generator.workers
        for index, worker in enumerate(workers):
            bridge = Rank(index, len(workers), store=self.sides.launchers.store, group="bridge")
            role = "training" if index < len(senders) else "generation"
            worker.send(role, Harness.refit, transfers, bridge)
        self.trainer.gather(workers)
