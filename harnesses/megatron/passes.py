"""What happens around each forward pass of a job, in generation and in training."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from certify.protocol import Launch, Progress
from harnesses.common.readout import Readout
from harnesses.common.recorder import Recorder, RowKeys
from harnesses.common.reductions import ReductionWatch
from harnesses.megatron.routing import Routers

# Watching doubles the cost of a pass, and later ones repeat the same operators.
WATCHED_PASSES = 2


@dataclass
class Passes:
    recorder: Recorder
    readout: Readout
    routers: Routers
    watch: ReductionWatch | None
    progress: Progress

    @contextmanager
    def launch(self, launch: Launch, keys: RowKeys) -> Iterator[None]:
        self.recorder.launch(launch, keys)
        early = len(self.recorder.activity.launches) <= WATCHED_PASSES
        with (
            self.routers.recording(self.recorder, launch.graph),
            self.watch if self.watch and early else nullcontext(),
        ):
            yield
        self.progress(0)
