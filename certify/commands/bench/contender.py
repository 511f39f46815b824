"""One stack of one side, in workers of its own: an engine patches its whole process."""

from collections import Counter
from pathlib import Path

from certify.core.errors import UsageError
from certify.core.maps import merge
from certify.core.schema import Config, Role, Stack
from certify.protocol import Harness, Job, Lap, Work
from certify.report.bench import TimedSide
from certify.running.display import Display
from certify.running.launchers import Launchers
from certify.running.serve import Server
from certify.running.sides import Sides


def with_stack(config: Config, role: Role, stack: Stack) -> Config:
    """The side on its own. The other keeps its layout, which decides this one's arithmetic."""
    side = config.side(role)
    if stack != side.stack:
        baseline = getattr(getattr(config.bench, stack), role)
        # Outside `invariant`, a kernel stands in for a library that every stack lacks.
        kernels = ({} if side.stack == "invariant" else side.kernels) | baseline.kernels
        options = merge(side.options, baseline.options)
        side = side.model_copy(update={"stack": stack, "kernels": kernels, "options": options})
    alone = {"placement": "dedicated", "steps": 0, "router_replay": False}
    return config.model_copy(update=alone | {role: side})


def shape_of(job: Job) -> tuple[int, int]:
    """The batch size, and each sequence's length when it is finished."""
    return len(job.requests), job.requests[0].positions.stop


class Contender(Sides):
    timed = True

    def __init__(
        self,
        config: Config,
        role: Role,
        stack: Stack,
        logs: Path,
        display: Display,
        launchers: Launchers,
    ) -> None:
        super().__init__(with_stack(config, role, stack), logs, display, launchers)
        self.role, self.stack = role, stack
        self.name, self.prefix = f"{stack} {role}", f"bench-{stack}-"
        self.laps: dict[tuple[int, int], list[dict[Work, Lap]]] = {}  # By shape, for each round.

    def summon(self) -> None:
        """Start the first rank without waiting, so that all contenders import at once."""
        self._resolve()
        self._group = self._summon([self.role])

    def greet(self) -> None:
        """Raise `UsageError` if the engine cannot run this stack here."""
        self._greet([self.role], self._group)
        if not self.capabilities[self.role].timing:
            engine = self.config.side(self.role).engine
            raise UsageError(f"{self.role}.engine={engine} has no Harness.time, which bench needs.")

    def warm_up(self, jobs: list[Job]) -> None:
        """Load, and run each job once: that compiles kernels, captures graphs and fills pools."""
        with self.display.stage(f"warming up {self.name}"):
            self.open[self.role].call(Harness.load)
            for job in jobs:
                self.open[self.role].call(Harness.time, job)

    def time(self, job: Job) -> None:
        """The slowest rank sets the pace."""
        ranks = self.open[self.role].call(Harness.time, job)
        slowest = {
            work: max((laps[work] for laps in ranks), key=lambda lap: lap.seconds)
            for work in ranks[0]
        }
        self.laps.setdefault(shape_of(job), []).append(slowest)

    def finish(self) -> TimedSide:
        ranks = self.open[self.role].serve(Server.facts)
        facts, calls = ranks[0], sum((Counter(it.kernel_calls) for it in ranks), Counter[str]())
        self.stop(self.role)
        return TimedSide(
            role=self.role,
            engine=self.config.side(self.role).engine,
            stack=self.stack,
            device_name=facts.device_name,
            versions=facts.versions,
            substitutions=facts.substitutions
            + [f"{it} replaced by {by}" for it, by in self.config.side(self.role).kernels.items()],
            settings=facts.settings,
            kernel_calls=calls,
        )
