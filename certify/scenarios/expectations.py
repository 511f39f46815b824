"""Expectations that several scenarios share."""

from collections.abc import Callable, Sequence

from certify.core.schema import Role
from certify.protocol import Activity, Launch, Request
from certify.scenarios.scenario import Expectation


def _seen(role: Role, complaint: str, test: Callable[[Launch], bool]) -> Expectation:
    return Expectation(role, complaint, lambda activity: any(map(test, activity.launches)))


# Every scenario carries these two: without them the sides would not be independent.
DECODED = _seen("generation", "generation never decoded from its cache", lambda it: it.decode)
TEACHER_FORCED = Expectation(
    "training",
    "scoring was not a teacher-forced pass in training mode",
    lambda activity: (
        bool(activity.launches)
        and all(launch.training and not launch.decode for launch in activity.launches)
    ),
)
DECODED_TOGETHER = _seen(
    "generation", "requests never shared a decode step", lambda it: it.decode and it.requests > 1
)
SCORED_TOGETHER = _seen(
    "training", "requests were never scored together", lambda it: it.requests > 1
)
WITH_GRADIENTS = _seen("training", "scoring did not record gradients", lambda it: it.gradients)
PREFILLED_BESIDE_DECODES = Expectation(
    "generation",
    "no prefill shared a pass with a decode",
    lambda activity: (
        any(launch.decode and launch.prefill for launch in activity.launches)
        or activity.events["late_arrivals"] > 0
    ),
)
REPLAYED_GRAPHS = _seen("generation", "no CUDA graph was replayed", lambda it: it.graph)
EAGER = Expectation(
    "generation",
    "a CUDA graph was replayed",
    lambda activity: not any(launch.graph for launch in activity.launches),
)
COLD = Expectation(
    "generation", "the prefix cache was not empty", lambda it: not it.events["cache_hit_tokens"]
)


def alone(role: Role) -> Expectation:
    return Expectation(
        role,
        f"a request had neighbours in {role}",
        lambda activity: all(launch.requests == 1 for launch in activity.launches),
    )


def counted(role: Role, event: str, complaint: str, least: int = 1) -> Expectation:
    return Expectation(role, complaint, lambda activity: activity.events[event] >= least)


def decoded_at(most: int) -> Expectation:
    def holds(activity: Activity) -> bool:
        steps = (launch for launch in activity.launches if launch.decode and not launch.prefill)
        return {step.rows for step in steps} >= set(range(1, most + 1))

    return Expectation("generation", f"decoding skipped a row count from 1 to {most}", holds)


def stepped(requests: Sequence[Request]) -> Expectation:
    """Every new token of the longest request but its first took a decode step."""
    steps = max(request.new_tokens for request in requests) - 1
    return Expectation(
        "generation",
        f"generation took fewer than {steps} decode steps",
        lambda activity: sum(launch.decode for launch in activity.launches) >= steps,
    )


def launched(role: Role, counts: Sequence[int]) -> Expectation:
    return Expectation(
        role,
        f"{role} skipped a row count from {min(counts):,} to {max(counts):,}",
        lambda activity: {launch.rows for launch in activity.launches} >= set(counts),
    )
