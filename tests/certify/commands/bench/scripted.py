"""An engine that does no work, and whose clock is a table."""

from certify.core.errors import Inconclusive
from certify.protocol import Capabilities, Harness, Lap, SideFacts

# The first entry is the warm-up's.
SECONDS = {"invariant": [99, 3, 8, 5], "stock": [1, 2, 4, 4], "native": [1, 6, 8, 10]}
EVENTS = []


class Scripted(Harness):
    capabilities = Capabilities(("invariant", "stock", "native"), parallelism=("pp",), timing=True)

    def load(self, beside=None):
        assert self.setup.timed
        self.stack, self.seconds = self.setup.side.stack, iter(SECONDS[self.setup.side.stack])
        EVENTS.append(f"load {self.stack}")

    def time(self, job):
        EVENTS.append(self.stack)
        if self.setup.side.options.get("crash"):
            raise Inconclusive("out of memory")
        return {"training": Lap(120, next(self.seconds), graphs=self.stack == "stock")}

    def facts(self):
        EVENTS.append(f"stop {self.stack}")
        return SideFacts("cpu", "none", {}, settings=self.setup.side.options)

    generate = score = None


class Untimed(Scripted):
    capabilities = Capabilities(stacks=("invariant",))
