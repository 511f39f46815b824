"""Say why a traced replay showed no difference, by replaying with less and less interference."""

from dataclasses import replace

from certify.localising.failure import Failure, first_bad
from certify.protocol import Completion
from certify.report.divergence import UNKNOWN, Divergence
from certify.running.sides import Sides

STALE = "generation read keys from its prefix cache that the current weights did not compute"
ALTERED = "generation read other keys from its prefix cache than it had computed"


def blame_prefix_cache(trigger: str | None, note: str) -> Divergence:
    return Divergence(
        layer=None,
        operator="prefix_cache",
        inconsistent=["generation"],
        trigger=trigger,
        notes=[note],
    )


def blame_stale_keys(sides: Sides, failure: Failure) -> Divergence:
    """The update is the trigger if a cache that the new weights have filled does no harm."""
    generating, scoring = failure.replays
    cold = replace(generating.job, schedule=replace(generating.job.schedule, warm=False))
    refilled = replace(failure, replays=[replace(generating, history=(cold,)), scoring])
    trigger = None if _recurs(sides, refilled, graphs=True) else "after an update"
    return blame_prefix_cache(trigger, STALE)


def explain_vanishing(sides: Sides, failure: Failure) -> Divergence:
    if failure.stale:
        return blame_stale_keys(sides, failure).model_copy(update={"vanished": True})
    outcomes = failure.exchange.generated, failure.exchange.scored
    graphs = any(launch.graph for each in outcomes for launch in each.activity.launches)
    trigger = None
    if _recurs(sides, failure, graphs=False):
        note = "observing makes the fault vanish: it recurs without hooks, and not with them"
    # A fault that comes and goes could follow the graphs once by luck.
    elif graphs and all(_recurs(sides, failure, graphs=it) == it for it in (True, False, True)):
        note = "observing makes the fault vanish: it needs CUDA graphs, which hide the operators"
        trigger = "under CUDA graphs"
    else:
        note = "it did not recur, even unobserved: it is not repeatable, or needs earlier scenarios"
    return Divergence(layer=None, operator=UNKNOWN, trigger=trigger, vanished=True, notes=[note])


def _recurs(sides: Sides, failure: Failure, graphs: bool) -> bool:
    firsts: dict[int, Completion] = {}
    pairs = []
    for replay in failure.replays[::-1]:
        outcome = replay.unobserved(sides, graphs)
        for index, completion in [*enumerate(outcome.completions), *outcome.dissent]:
            request = replay.job.requests[index].id
            pairs.append((request, firsts.setdefault(request, completion), completion))
    return bool(first_bad(pairs))
