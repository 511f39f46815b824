"""A scenario, and the proof that it happened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from certify.core.schema import Role
from certify.protocol import Activity, Capabilities, Outcome, Request, Sampling, Schedule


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
    fresh_process: bool = False  # Both sides restart before it.
    tied_routers: bool = False  # On both sides, experts' router rows are equal in groups.
    # For what only generation's results can show: it returns the complaints.
    audit: Callable[[Outcome], list[str]] = lambda outcome: []
    returned: Sampling | None = None  # For a server: what its one kind of logprob has been through.


@dataclass
class Plan:
    scenarios: list[Scenario] = field(default_factory=list)
    not_covered: dict[str, str] = field(default_factory=dict)
    before_update: list[Scenario] = field(default_factory=list)  # Run last before each update.
    after_update: list[Scenario] = field(default_factory=list)  # Run after each refit.
    steps: int = 0  # The suite needs at least this many updates.
    reloads: bool = False  # Where there is no update, it wants a refit with no optimizer.
    sweeps_kernels: bool = False  # Replaced kernels are also called by themselves.


@dataclass(frozen=True)
class Workload:
    """What a suite has to work with."""

    prompts: Sequence[tuple[int, ...]]
    sampling: Sampling
    vocabulary: int
    context: int
    capabilities: dict[Role, Capabilities]
    experts: int = 0  # In each MoE layer.
    activations: int = 1  # Of one token: the layers times the hidden size.
    windows: Sequence[int] = ()  # Of the layers with sliding-window attention.
    chunk: int | None = None  # Of the delta rule's chunked form, if the model has that block.
    special: Sequence[int] = (0,)  # Token ids that may be treated otherwise, end-of-sequence first.
    own_prompts: bool = False  # The user's, which may be too few or too short to show anything.
