"""The ranks of one side, called as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, TypeVar

import numpy as np

from certify.core.errors import Inconclusive
from certify.protocol import Completion, Job, Outcome, Progress, Request
from certify.running.serve import Server
from certify.running.worker import P, Worker, gather

T = TypeVar("T")
R = TypeVar("R")
Method = Callable[Concatenate[T, P], R]
DTYPES = {"tokens": np.int64, "logprobs": np.float32, "processed": np.float32, "digests": np.int64}


@dataclass(frozen=True)
class Merged(Outcome):
    """Each request's first result, and by its index any other that a later rank gave."""

    dissent: list[tuple[int, Completion]] = field(default_factory=list)


@dataclass
class Ranks(Generic[T]):
    """Each worker holds a `T`. Calls take its unbound methods, so that mypy checks them."""

    name: str  # A role, or "reference".
    workers: list[Worker]
    timeout: float
    progress: Progress
    loaded: bool = False

    def start(
        self, method: Method[T, P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], list[R]]:
        """Return a function that waits for each rank's result. Results come in the calls' order."""
        for worker in self.workers:
            worker.send(self.name, method, *args, **kwargs)
        return self.gather

    def gather(self, workers: Sequence[Worker] | None = None) -> list[Any]:
        return gather(self.workers if workers is None else workers, self.timeout, self.progress)

    def call(self, method: Method[T, P, R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        return self.start(method, *args, **kwargs)()

    def ask(self, method: Method[T, P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.call(method, *args, **kwargs)[0]

    def serve(self, method: Callable[[Server, str], R]) -> list[R]:
        """Ask each rank's process about the object, and not the object itself."""
        for worker in self.workers:
            worker.send(None, method, self.name)
        return self.gather()

    def run(
        self,
        method: Callable[Concatenate[T, Job, P], Outcome],
        job: Job,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Merged:
        """Run a job, and check that what comes back is what was asked for."""
        outcomes = self.call(method, job, *args, **kwargs)
        for outcome in outcomes:
            if (count := len(outcome.completions)) != len(job.requests):
                raise Inconclusive(f"{self.name} answered {count} of {len(job.requests)} requests")
        completions, dissent = [], []
        for index, request in enumerate(job.requests):
            answers = [outcome.completions[index] for outcome in outcomes]
            first, *others = self._distinct(request, [it for it in answers if it is not None])
            completions.append(first)
            dissent += [(index, other) for other in others]
        # Ranks know different layers or rows, and give -1 for the rest.
        known = [outcome.routing for outcome in outcomes if outcome.routing is not None]
        routing = [np.maximum.reduce(parts) for parts in zip(*known, strict=True)]
        return Merged(completions, outcomes[0].activity, routing or None, dissent)

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def _distinct(self, request: Request, answers: Sequence[Completion]) -> list[Completion]:
        if not answers:
            raise Inconclusive(f"no rank of {self.name} answered request {request.id}")
        distinct: dict[bytes, Completion] = {}
        for answer in answers:
            arrays = {name: getattr(answer, name) for name in DTYPES}
            for name, array in arrays.items():
                if array.dtype != DTYPES[name] or array.shape != (request.new_tokens,):
                    raise Inconclusive(
                        f"{self.name} returned {name} as {array.dtype}{list(array.shape)}, "
                        f"not {np.dtype(DTYPES[name])}[{request.new_tokens}]"
                    )
            if request.forced is not None and tuple(answer.tokens.tolist()) != request.forced:
                raise Inconclusive(f"{self.name} did not follow the tokens that it was given")
            distinct.setdefault(b"".join(array.tobytes() for array in arrays.values()), answer)
        return list(distinct.values())
