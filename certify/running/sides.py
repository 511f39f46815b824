"""Start, load and stop a run's workers."""

import itertools
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from certify.core.errors import UsageError
from certify.core.schema import ROLES, Config, Role
from certify.inputs.model import resolve_model
from certify.precision.assignment import assign
from certify.protocol import (
    Capabilities,
    Harness,
    Model,
    Rank,
    ReferenceWorker,
    Setup,
    SideFacts,
    TracedModule,
)
from certify.running.display import Display
from certify.running.launchers import Launchers
from certify.running.process import Command
from certify.running.ranks import Ranks
from certify.running.seats import Seat
from certify.running.serve import Server
from certify.running.support import check_capabilities, check_config
from certify.running.worker import Worker

# Up to this many parameters, both sides stay loaded. Larger models take turns where they can.
SMALL_MODEL = 2_000_000_000


class Sides:
    timed = False  # See `Setup.timed`.
    prefix = ""  # Tells these workers and their groups from others under the same launchers.

    def __init__(
        self, config: Config, logs: Path, display: Display, launchers: Launchers | None = None
    ) -> None:
        self.config, self.logs, self.display = config, logs, display
        self.launchers = launchers or Launchers()
        self.colocated = config.placement == "colocated"
        self.together = self.colocated or config.steps > 0 or config.suite == "full"
        self.capabilities: dict[Role, Capabilities] = {}
        self.open: dict[str, Ranks[Harness]] = {}
        self.reloaded = False  # Both sides have other weights now, and so gets any new process.
        self._stopped: dict[str, list[list[SideFacts]]] = defaultdict(list)
        self._groups = itertools.count()
        self._successors: dict[Role, tuple[Ranks[Harness], int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for side in [*self.open.values(), *(side for side, _ in self._successors.values())]:
            side.close()

    def start(self, reference: bool = False) -> None:
        """Open the engines side by side, and refuse what they cannot do. Nothing is loaded."""
        self._resolve()
        if reference:
            worker = self.launchers.start(0, Command("reference"), self.logs)
            self.reference: Ranks[ReferenceWorker] = self._side("reference", [worker])
            worker.send(None, Server.open_helper, "reference", "reference", self.config, self.model)
        self._open(list(ROLES))
        if reference:
            self.reference.gather()

    def use(self, role: Role) -> Ranks[Harness]:
        """The side, loaded. If only one copy of the model fits, the other side is stopped."""
        other: Role = "training" if role == "generation" else "generation"
        if not self.together and other in self.open and self.open[other].loaded:
            self.stop(other)
        if role not in self.open and role in self._successors:
            self.open[role], group = self._successors.pop(role)
            self._greet([role], group)
        if role not in self.open:
            self._open(list(ROLES) if self.colocated else [role])
        side = self.open[role]
        if not side.loaded:
            beside = self.colocated and role == "generation"
            if beside:
                self.use("training")
            with self.display.stage(f"loading for {role}"):
                if beside:
                    side.serve(Server.load_beside_training)
                else:
                    side.call(Harness.load)
            side.loaded = True
            if self.reloaded:
                side.call(Harness.reload)
        return side

    def expect_restart(self, role: Role) -> None:
        """Let the side's next process import its engine while the open one works."""
        if not self.colocated:
            current = self.open[role]
            try:
                group = self._summon([role])
                self._successors[role] = self.open[role], group
            finally:
                self.open[role] = current

    def stop(self, name: str) -> None:
        """End a side's processes, keeping their facts. Colocated sides end together."""
        names = ROLES if self.colocated and name in ROLES else [name]
        sides = [self.open[name] for name in names if name in self.open]
        for side in sides:
            if side.loaded:
                self._stopped[side.name].append(side.serve(Server.facts))
        for side in sides:
            self.open.pop(side.name).close()

    def facts(self, role: Role) -> list[list[SideFacts]]:
        """Each rank's facts, for each time that the side was loaded."""
        side = self.open.get(role)
        return self._stopped[role] + ([side.serve(Server.facts)] if side and side.loaded else [])

    @cached_property
    def module_order(self) -> list[TracedModule] | None:
        """An unknown family has no operators to trace, so both sides trace these modules."""
        if self.model.spec.has_blocks:
            return None
        return self.use("training").ask(Harness.module_order)

    def _resolve(self) -> None:
        check_config(self.config)
        model = resolve_model(self.config.model)
        self.assignment = assign(self.config.precision, model)
        self.assignment.check(self.config)
        self.model: Model = replace(model, mxfp8=self.assignment.mxfp8, fp8=self.assignment.fp8)
        self.together |= _parameters(self.model) <= SMALL_MODEL

    def _open(self, roles: list[Role]) -> None:
        """Each side's first rank checks the settings before its other ranks start."""
        roles = roles[::-1]  # Colocated generation moves into training's workers.
        self._greet(roles, self._summon(roles))

    def _summon(self, roles: list[Role]) -> int:
        group = next(self._groups)
        for role in roles:
            self._add_rank(self._side(role, []), role, group)
        return group

    def _greet(self, roles: list[Role], group: int) -> None:
        for role in roles[::-1] if not self.colocated else roles:
            (can,) = self.open[role].gather()
            if not isinstance(can, Capabilities):
                engine = self.config.side(role).engine
                raise UsageError(f"{role}.engine={engine} is no certify.protocol.Harness.")
            check_capabilities(self.config, role, can)
            self.capabilities[role] = can
        for role in roles:
            for _ in range(1, self.config.side(role).workers):
                self._add_rank(self.open[role], role, group)
        for role in roles:
            self.open[role].gather(self.open[role].workers[1:])

    def _add_rank(self, side: Ranks[Harness], role: Role, group: int) -> None:
        settings, index = self.config.side(role), len(side.workers)
        count = settings.workers
        host: Role = "training" if self.colocated else role
        seats = self._seats(host)
        seat = seats[index]
        if host != role:
            worker = self.open[host].workers[index]
        else:
            suffix = f"-rank{index}" if count > 1 else ""
            name = self.prefix + ("colocated" if self.colocated else role) + suffix
            defaults = self.launchers.defaults
            neighbours = sum(it.launcher == seat.launcher for it in seats)
            command = Command(name, settings.python, settings.environment, defaults, neighbours)
            worker = self.launchers.start(seat.launcher, command, self.logs)
        side.workers.append(worker)
        rank = Rank(index, count, seat.slot, self.launchers.store, f"{self.prefix}{host}-{group}")
        setup = Setup(self.config, role, self.model, rank, self.timed)
        worker.send(None, Server.open_harness, setup)

    def _seats(self, role: Role) -> list[Seat]:
        hosts: list[Role] = ["training"] if self.colocated else ["training", "generation"]
        sizes = [self.config.side(host).workers for host in hosts]
        return self.launchers.seats(sizes, self.together)[hosts.index(role)]

    def _side(self, name: str, workers: list[Worker]) -> Ranks[Any]:
        self.open[name] = Ranks(name, workers, self.config.timeout, self.display.advance)
        return self.open[name]


def _parameters(model: Model) -> int:
    """A rough count, on the high side."""
    spec = model.spec
    if not spec.has_blocks:  # FP8 stores a byte for each. Synthetic weights may be any number.
        return sum(path.stat().st_size for path in model.weight_files) or SMALL_MODEL + 1
    widths = (spec.mlp.width if spec.mlp else 0), (spec.experts * spec.moe.width if spec.moe else 0)
    layer = 6 * spec.hidden_size + 3 * max(widths)
    return spec.hidden_size * (len(spec.layers) * layer + 2 * spec.vocab_size)
