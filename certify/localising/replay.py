"""Run a job again under the tracer, and gather its ranks' hashes into observations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.comparison.bits import common_prefix
from certify.core.schema import Role
from certify.protocol import Harness, Job, Request, TracedModule
from certify.running.ranks import Merged, Ranks
from certify.running.sides import Sides

METHODS = {"generation": Harness.generate, "training": Harness.score}
# One computation of a row. `content` stands for its token and all before it, so rows of equal
# content must be equal, whichever request, pass, rank or side they belong to.
FIELDS = "content hash trace rank launch rows request position"
Observations = NDArray[np.void]
OBSERVATION = np.dtype([(name, np.int64) for name in FIELDS.split()])


class Untraceable(Exception):
    """A side's harness has no tracing."""


@dataclass(frozen=True)
class Replay:
    role: Role
    job: Job
    watched: dict[int, int]  # Request id -> how many leading positions.
    history: tuple[Job, ...] = ()  # The jobs before it, which fill the prefix cache.
    tied: bool = False
    restart: bool = False
    sketched: tuple[int, ...] | None = None  # Watch only these positions, and sketch their values.

    def observed(self, sides: Sides) -> list["Trace"]:
        """The job's trace comes last. Before it are those of the rows that it may find cached."""
        order = sides.module_order
        if self.restart:
            sides.stop(self.role)
        with self._side(sides) as side:
            earlier = [replace(self, job=job, watched=self._shared(job)) for job in self.history]
            replays = [replace(it, history=self.history[:n]) for n, it in enumerate(earlier)]
            return [Trace(each, each._trace(side, order)) for each in [*replays, self]]

    def unobserved(self, sides: Sides, graphs: bool) -> Merged:
        with self._side(sides) as side:
            for job in *self.history, self.job:
                outcome = side.run(METHODS[self.role], job if graphs else _eager(job))
            return outcome

    def focused(self, sides: Sides, focus: dict[str, Any]) -> "Trace":
        order = sides.module_order
        with self._side(sides) as side:
            for job in self.history:
                side.run(METHODS[self.role], _eager(job))
            return Trace(self, self._trace(side, order, focus))

    def _trace(
        self,
        side: Ranks[Harness],
        order: list[TracedModule] | None,
        focus: dict[str, Any] | None = None,
    ) -> list[dict[str, Any]]:
        more: list[Any] = [focus, self.sketched or None, order]
        while more and more[-1] is None:
            more.pop()
        ranks = side.call(
            Harness.trace, METHODS[self.role].__name__, _eager(self.job), self.watched, *more
        )
        if ranks[0] is None:
            if self.tied:
                side.call(Harness.tie_routers, False)
            raise Untraceable(f"the engine of {self.role} cannot be traced")
        return ranks

    def _shared(self, earlier: Job) -> dict[int, int]:
        prompts = [np.array(it.prompt) for it in self.job.requests if it.id in self.watched]
        return {
            request.id: max(common_prefix(tokens, prompt) for prompt in prompts)
            for request in earlier.requests
            for tokens in [np.array(request.prompt + (request.forced or ()))]
        }

    @contextmanager
    def _side(self, sides: Sides) -> Iterator[Ranks[Harness]]:
        side = sides.use(self.role)
        if self.tied:
            side.call(Harness.tie_routers, True)
        yield side
        if self.tied:
            side.call(Harness.tie_routers, False)


class Trace:
    """What harnesses.tracing returned on each rank, for one job."""

    def __init__(self, replay: Replay, ranks: list[dict[str, Any]]) -> None:
        self.replay, self.role, self.ranks = replay, replay.role, ranks
        self.points: list[tuple[int, str, str, tuple[int, ...]]] = ranks[0]["points"]
        self.sequences: dict[int, tuple[int, ...]] = {}
        for index, request in enumerate(replay.job.requests):
            answers = (rank["outcome"].completions[index] for rank in ranks)
            tokens = next(answer.tokens for answer in answers if answer is not None)
            self.sequences[request.id] = request.prompt + tuple(tokens.tolist())
        self._rows = [self._describe_rows(number, rank) for number, rank in enumerate(ranks)]

    def at(self, point: int) -> Observations:
        """A point's whole rows. Ranks that hold column shards add up to one observation."""
        return np.concatenate([self._observations(point, it) for it in self._groups(point)])

    def sketches(self, point: int) -> NDArray[np.float32]:
        """For a replay with `sketched`: one for each of `at(point)`."""
        found = []
        for group in self._groups(point):
            seen = self.ranks[group[0]]["seen"][point]
            found.append(np.sum([self.ranks[n]["sketches"][point][seen] for n in group], 0))
        return np.concatenate(found)

    def rows_like(self, point: int, row: np.void) -> Observations:
        """Those with the same content, which should have the same bits."""
        rows = self.at(point)
        return rows[rows["content"] == row["content"]]

    def scored(self, requests: Sequence[Request]) -> list[Request]:
        """These requests, forced to the tokens that they got here."""
        return [replace(it, forced=self.sequences[it.id][len(it.prompt) :]) for it in requests]

    def about(self, point: int, fact: str) -> str | None:
        facts = (rank["about"].get(point, {}).get(fact) for rank in self.ranks)
        return next(filter(None, facts), None)

    def until(self, row: np.void) -> Replay:
        """The least of the job that still brings about this row's pass."""
        replay, keys = self.replay, self.ranks[row["rank"]]["keys"]
        watched = {int(row["request"]): int(row["position"]) + 1}
        first = 0 if self.role == "generation" else row["launch"]
        reached = dict(np.concatenate(keys[first : row["launch"] + 1]).tolist())
        if len({_signature(rank["keys"]) for rank in self.ranks}) > 1:
            return replace(replay, watched=watched)  # Fewer requests would be dealt differently.
        kept = [n for n, request in enumerate(replay.job.requests) if request.id in reached]
        requests = [replay.job.requests[index] for index in kept]
        if self.role == "generation":
            for index, request in enumerate(requests):
                new = min(request.new_tokens, max(2, reached[request.id] + 3 - len(request.prompt)))
                forced = request.forced and request.forced[:new]
                requests[index] = replace(request, new_tokens=new, forced=forced)
        routing = replay.job.replay and [replay.job.replay[index] for index in kept]
        job = replace(replay.job, requests=requests, replay=routing)
        return replace(replay, job=job, watched=watched)

    def first_position(self, request: int) -> int:
        """The first of a watched request's positions that was computed, and not found cached."""
        rows = np.concatenate([rows for rows, _ in self._rows])
        return int(rows["position"][rows["request"] == request].min())

    def occurrence(self, row: np.void) -> int:
        """How many earlier passes of its rank computed the same request's same position."""
        rows = self._rows[row["rank"]][0]
        same = (rows["request"] == row["request"]) & (rows["position"] == row["position"])
        return len(np.unique(rows["launch"][same & (rows["launch"] < row["launch"])]))

    def _groups(self, point: int) -> list[list[int]]:
        """The ranks that hold a whole row between them."""
        whole = []
        sharded: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
        for number, rank in enumerate(self.ranks):
            shard, shards = rank["about"].get(point, {}).get("shard", (0, 1))
            if shards > 1:
                sharded[rank["replica"]].setdefault(shard, number)
            else:
                whole.append([number])
        return whole + [list(group.values()) for group in sharded.values()]

    def _observations(self, point: int, numbers: Sequence[int]) -> Observations:
        rows, following = self._rows[numbers[0]]
        seen = self.ranks[numbers[0]]["seen"][point]
        found = rows[seen]
        found["hash"] = np.sum([self.ranks[n]["hashes"][point][seen] for n in numbers], 0)
        _, name, operator, _ = self.points[point]
        if operator == "logprobs":  # They depend on the next token too, and on the settings.
            settings = hash(self.replay.job.sampling) if name == "processed" else 0
            found["content"] = following[seen] ^ settings
        return found

    def _describe_rows(
        self, number: int, rank: dict[str, Any]
    ) -> tuple[Observations, NDArray[Any]]:
        launches, requests, positions = rank["rows"].T
        rows = np.zeros(len(launches), OBSERVATION)
        following = np.zeros(len(rows), np.int64)
        rows["rank"], rows["launch"] = number, launches
        rows["request"], rows["position"] = requests, positions
        rows["rows"] = np.array([len(keys) for keys in rank["keys"]], np.int64)[launches]
        for request in np.unique(requests).tolist():
            contents, own = _contents(self.sequences[request]), requests == request
            rows["content"][own] = contents[positions[own]]
            following[own] = contents.take(positions[own] + 1, mode="clip")
        return rows, following


def _eager(job: Job) -> Job:
    """A CUDA graph's replay calls no hook."""
    return replace(job, schedule=replace(job.schedule, graphs=False))


def _signature(keys: Sequence[NDArray[np.int64]]) -> int:
    return hash(tuple(each.tobytes() for each in keys))


def _contents(tokens: Sequence[int]) -> NDArray[np.int64]:
    """A hash of each prefix: a running sum of its scrambled (position, token) pairs."""
    mixed = np.array(tokens, np.uint64) + (np.arange(1, len(tokens) + 1, dtype=np.uint64) << 32)
    for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        mixed = (mixed ^ (mixed >> 29)) * np.uint64(multiplier)
    return np.cumsum(mixed ^ (mixed >> 32)).view(np.int64)
