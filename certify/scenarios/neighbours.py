"""The same requests in other company, in other layouts, and in another process."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from certify.protocol import Outcome, Request, Schedule, tie_size
from certify.scenarios.planner import Planner

NEW_TOKENS = 8
LENGTHS = (97, 2, 191, 33, 257, 15, 64)


def ragged(planner: Planner) -> list[Request]:
    """Requests of unlike lengths. One holds the ids that engines like to use for padding."""
    last = planner.workload.vocabulary - 1
    prompts: list[int | tuple[int, ...]] = [*LENGTHS, (0, 0, last, 1, 2, last, 0)]
    return [planner.request(prompt, NEW_TOKENS) for prompt in prompts]


def own_work(planner: Planner) -> None:
    new = max(2, min(2 * NEW_TOKENS, planner.context // 2))
    requests = [planner.request(max(1, min(it, planner.context - new)), new) for it in LENGTHS]
    together = Schedule(min(len(requests), planner.most_requests))
    scoring = Schedule(3 if planner.has("training", "batching") else 1)
    planner.add("random-prompts", requests, together, scoring)


def layouts(planner: Planner, requests: Sequence[Request]) -> None:
    count, gradients = len(requests), planner.has("training", "gradients")
    packed = Schedule(count, padding="packed")
    planner.add("alone", requests)
    planner.add("right-padding", requests, Schedule(count), Schedule(count))
    planner.add("left-padding", requests[::-1], Schedule(5), Schedule(5, padding="left"))
    planner.add("packing", requests, Schedule(3), replace(packed, gradients=gradients))
    planner.add("packing-reversed", requests[::-1], Schedule(count), packed)
    arriving = [replace(request, arrival=2 * index) for index, request in enumerate(requests)]
    planner.add("arrivals", arriving, Schedule(count))


def shared_prefix(planner: Planner) -> None:
    """A group such as GRPO samples, for which an engine may attend to the prefix only once."""
    prefix = planner.noise(max(256, planner.block) + 37)
    suffixes = 0, 0, 0, 1, 3, 8, 13, 21, 34
    requests = [planner.request(prefix + planner.noise(n), NEW_TOKENS) for n in suffixes]
    planner.add("shared-prefix", requests, Schedule(len(requests)), Schedule(3))


def tied_routers(planner: Planner) -> None:
    requests = ragged(planner)  # Other weights give other bits, so the ids are new.
    if planner.workload.experts:
        planner.add(
            "tied-routers", requests, Schedule(5), Schedule(2), tied_routers=True, audit=_tied
        )
    else:
        planner.skip("tied-routers", "the model has no experts")


def _tied(outcome: Outcome) -> list[str]:
    """Experts that tie are chosen together, so a token's choices fall into few groups."""
    if outcome.routing is None:
        return ["generation reported no routing, which would show the ties"]
    choices = np.concatenate(outcome.routing)
    choices = choices[choices[..., 0] >= 0]
    top_k = choices.shape[1]
    size = tie_size(top_k)
    groups = 1 + np.count_nonzero(np.diff(choices // size), axis=1)
    # The last group of experts may be short, and let a token reach into one more.
    few = groups <= math.ceil(top_k / size) + (choices[:, -1] > choices.max() - size)
    return [] if few.mean() > 0.99 else ["router scores did not tie"]


def fresh_process(planner: Planner, requests: Sequence[Request]) -> None:
    """Repeat `right-padding`. It comes first in the new process, so it meets no tuned state."""
    together = Schedule(len(requests))
    planner.add("fresh-process", requests, together, together, fresh_process=True)
