"""A scenario, and the proof that it happened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from certify.config.schema import Role
from certify.protocol import Activity, Request, Sampling, Schedule


@dataclass(frozen=True)
class Expectation:
    role: Role
    complaint: str  # What to say when it does not hold.
    holds: Callable[[Activity], bool]


@dataclass(frozen=True)
class Scenario:
    """Requests that share an id across scenarios must give the same bits in all of them."""

    name: str
    requests: Sequence[Request]
    sampling: Sampling
    generation: Schedule
    scoring: Schedule
    expectations: Sequence[Expectation] = ()


@dataclass
class Plan:
    scenarios: list[Scenario] = field(default_factory=list)
    not_covered: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Workload:
    """What a suite has to work with."""

    prompts: Sequence[tuple[int, ...]]
    sampling: Sampling
    vocabulary: int
    context: int
    features: dict[Role, frozenset[str]]
