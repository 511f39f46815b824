"""Expectations that several scenarios share."""

from certify.config.schema import Role
from certify.scenarios.scenario import Expectation

# Every scenario carries these two: without them the sides would not be independent.
DECODED = Expectation(
    "generation",
    "generation never decoded from its cache",
    lambda activity: any(launch.decode for launch in activity.launches),
)
TEACHER_FORCED = Expectation(
    "training",
    "scoring was not a teacher-forced pass in training mode",
    lambda activity: (
        bool(activity.launches)
        and all(launch.training and not launch.decode for launch in activity.launches)
    ),
)
DECODED_TOGETHER = Expectation(
    "generation",
    "requests never shared a decode step",
    lambda activity: any(launch.decode and launch.requests > 1 for launch in activity.launches),
)
SCORED_TOGETHER = Expectation(
    "training",
    "requests were never scored together",
    lambda activity: any(launch.requests > 1 for launch in activity.launches),
)
WITH_GRADIENTS = Expectation(
    "training",
    "scoring did not record gradients",
    lambda activity: any(launch.gradients for launch in activity.launches),
)


def alone(role: Role) -> Expectation:
    return Expectation(
        role,
        f"a request had neighbours in {role}",
        lambda activity: all(launch.requests == 1 for launch in activity.launches),
    )
