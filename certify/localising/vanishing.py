"""Say why a traced replay showed no difference, by replaying with less and less interference."""

from certify.localising.failure import Failure, first_bad
from certify.report.divergence import UNKNOWN, Divergence
from certify.running.sides import Sides


def explain_vanishing(sides: Sides, failure: Failure) -> Divergence:
    if failure.stale:
        note = "generation read keys from its prefix cache that the current weights did not compute"
        return Divergence(
            layer=None,
            operator="prefix_cache",
            inconsistent=["generation"],
            trigger="after an update",
            vanished=True,
            notes=[note],
        )
    outcomes = failure.trial.generated, failure.trial.scored
    graphs = any(launch.graph for each in outcomes for launch in each.activity.launches)
    trigger = None
    if _recurs(sides, failure, graphs=False):
        note = "observing makes the fault vanish: it recurs without hooks, and not with them"
    elif graphs and _recurs(sides, failure, graphs=True):
        note = "observing makes the fault vanish: it needs CUDA graphs, which hide the operators"
        trigger = "under CUDA graphs"
    else:
        note = "it did not recur, even unobserved: it is not repeatable, or needs earlier scenarios"
    return Divergence(layer=None, operator=UNKNOWN, trigger=trigger, vanished=True, notes=[note])


def _recurs(sides: Sides, failure: Failure, graphs: bool) -> bool:
    firsts, pairs = {}, []
    for replay in failure.replays[::-1]:
        outcome = replay.unobserved(sides, graphs)
        for index, completion in [*enumerate(outcome.completions), *outcome.dissent]:
            request = replay.job.requests[index].id
            pairs.append((request, firsts.setdefault(request, completion), completion))
    return bool(first_bad(pairs))
