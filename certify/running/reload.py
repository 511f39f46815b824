"""A refit with no optimizer. Each side takes it in its turn, so it fits where the model does."""

from collections.abc import Sequence

from certify.protocol import Harness
from certify.report.schema import Refit
from certify.running.jobs import Generated, Generator
from certify.running.refit import Holdings, compare
from certify.running.sides import Sides
from certify.scenarios.scenario import Scenario


class Reload:
    def __init__(self, sides: Sides, scenarios: Sequence[Scenario]) -> None:
        self.sides, self.scenarios = sides, scenarios
        self.generated: list[Generated] = []
        self.refusal: str | None = None  # Why a side could not.
        self._served: Holdings | None = None

    def generation(self) -> None:
        """The engine must be the one that has just run, with whatever it has cached."""
        sides, side = self.sides, self.sides.use("generation")
        generator = Generator(sides.capabilities["generation"].forcing)
        with sides.display.stage("refitting"):
            self.refusal = side.ask(Harness.reload)
            if self.refusal:
                return
            self._served = Holdings.read(side)
        tokens = sum(it.new_tokens for scenario in self.scenarios for it in scenario.requests)
        with sides.display.stage("generating", tokens):
            self.generated = [generator.generate(side, scenario) for scenario in self.scenarios]

    def finish(self) -> Refit | None:
        """Sides that take turns have called `generation` already."""
        sides, trainer = self.sides, self.sides.use("training")
        before = Holdings.read(trainer)
        if sides.together:
            self.generation()
        with sides.display.stage("refitting"):
            self.refusal = self.refusal or trainer.ask(Harness.reload)
            if self.refusal or self._served is None:
                return None
            trained, sides.reloaded = Holdings.read(trainer), True
        shared = sides.colocated and all(sides.use("generation").call(Harness.shares_model))
        refit = compare(trained, self._served, 1, trained.moved_from(before), shared)
        return refit.model_copy(update={"trained": False})
