"""Find a trigger that no call of the operator shows, by replays that change one thing at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from certify.core.schema import Role
from certify.localising.difference import Difference, compare, first_difference
from certify.localising.failure import Failure, alone, first_bad
from certify.localising.lengths import Prefills, row_count_is_ruled_out, row_count_trigger
from certify.localising.pattern import beyond_chance
from certify.localising.replay import Observations, Replay, Trace
from certify.localising.trigger import span_words
from certify.running.sides import Sides

PROCESSING = {
    "temperature": (1.0, "at a temperature other than 1"),
    "top_k": (None, "under top-k"),
    "top_p": (1.0, "under top-p"),
}


def schedule_trigger(
    sides: Sides, difference: Difference, row: np.void, other: np.void
) -> str | None:
    """What makes the side of `row` give these bits in its pass, and not those of `other`."""
    trace, prefills = difference.traces[row["trace"]], Prefills(sides, difference, row)

    def run(replay: Replay) -> Observations:
        return replay.observed(sides)[-1].rows_like(difference.point, row)

    failing = replace(trace.until(row), restart=False)
    if row["hash"] not in run(failing)["hash"]:
        return None  # Nothing can be learnt from a replay whose bits do not come again.
    if trigger := _ranks(sides, difference, row, other) or row_count_trigger(prefills, other):
        return trigger

    def cures(rows: Observations) -> bool:
        cured = len(rows) and (rows["hash"] == other["hash"]).all()
        return bool(cured) and row_count_is_ruled_out(prefills, int(rows[0]["rows"]))

    if needed := [words for words, it in _conditions(failing, trace, row) if cures(run(it))]:
        return ", ".join(needed)
    lone = run(_alone(trace, row))
    prefilled, decoded = (lone[lone["request"] == number] for number in (0, 1))
    if row["hash"] not in lone["hash"]:
        crowded = len(failing.job.requests) > 1 and failing.job.schedule.batch_size > 1
        plain = not any(_conditions(failing, trace, row))
        return "beside other requests" if crowded and plain and cures(lone) else None
    if row["hash"] in decoded["hash"] and cures(prefilled):
        return "between decode and prefill"
    return None


def _alone(trace: Trace, row: np.void) -> Replay:
    sequence = trace.sequences[int(row["request"])]
    return alone(trace.role, trace.replay, sequence, int(row["position"]))


def _conditions(replay: Replay, trace: Trace, row: np.void) -> Iterator[tuple[str, Replay]]:
    """Each thing that is special about the row's job, and the job without it."""
    schedule = replay.job.schedule

    def having(**changes: Any) -> Replay:
        return replace(replay, job=replace(replay.job, schedule=replace(schedule, **changes)))

    if schedule.gradients:
        yield "when gradients are recorded", having(gradients=False)
    if schedule.padding != "right":
        words = "with left padding" if schedule.padding == "left" else "with packed sequences"
        yield words, having(padding="right")
    if schedule.warm and trace.first_position(int(row["request"])):
        yield "with a warm prefix cache", replace(having(warm=False), history=())
    if schedule.cache_tokens and trace.occurrence(row):
        yield "when a row is computed again, after preemption", having(cache_tokens=None)
    if schedule.token_budget:
        yield "when prefills are cut into chunks", having(token_budget=None)


def _ranks(sides: Sides, difference: Difference, row: np.void, other: np.void) -> str | None:
    """Every rank runs the row in the same passes, twice, and the same ones stray."""
    trace = difference.traces[row["trace"]]
    if len({rank["replica"] for rank in trace.ranks}) == 1:
        return None
    strays = set()
    for _ in range(2):
        rows = _alone(trace, row).observed(sides)[-1].rows_like(difference.point, row)
        if len({tuple(rows["rows"][rows["rank"] == rank]) for rank in rows["rank"]}) != 1:
            return None
        odd = rows["hash"] != other["hash"]
        if odd.all() or not odd.any() or np.isin(rows["rank"][odd], rows["rank"][~odd]).any():
            return None
        strays.add(tuple(np.unique(rows["rank"][odd]).tolist()))
    if len(strays) > 1:
        return None
    ranks = strays.pop()
    where = f"at ranks {', '.join(map(str, ranks))}"
    if ranks[-1] - ranks[0] < len(ranks):
        where = span_words(ranks[0], ranks[-1], 0, int(rows["rank"].max()), "rank")
    return f"{where} of {trace.role}"


def process_trigger(sides: Sides, failure: Failure, roles: Sequence[Role]) -> str | None:
    """A job of the earlier process now gives other results than it did, and gives them steadily."""
    for replay, before in failure.before:
        if replay.role in roles:
            first, second = (replay.unobserved(sides, graphs=True).completions for _ in range(2))
            numbers = range(len(before))
            if first_bad(zip(numbers, before, first, strict=True)) and not first_bad(
                zip(numbers, first, second, strict=True)
            ):
                return "in a new process"
    return None


def setting_trigger(sides: Sides, failure: Failure, difference: Difference) -> str | None:
    """A setting of both sides, without which enough rows agree."""

    def cures(tied: bool, **sampling: Any) -> bool:
        traces: list[Trace] = []
        for replay in failure.replays:
            job = replace(replay.job, sampling=replay.job.sampling.model_copy(update=sampling))
            if replay.role == "training":  # An engine that cannot be forced has sampled anew.
                job = replace(job, requests=traces[-1].scored(job.requests), replay=None)
            traces += replace(replay, job=job, tied=tied, restart=False).observed(sides)
        agreeing = len(compare(traces, difference.point).first)
        rate = (difference.bad.sum() - 1) / len(difference.bad)
        return beyond_chance(rate, agreeing) and not first_difference(traces, difference.point)

    tied, sampling = failure.exchange.scenario.tied_routers, failure.exchange.scoring_job.sampling
    if tied and cures(False):
        return "with tied router scores"
    if difference.traces[0].points[difference.point][1] != "processed":
        return None
    used = {name: it for name, it in PROCESSING.items() if getattr(sampling, name) != it[0]}
    if needed := [words for name, (off, words) in used.items() if cures(tied, **{name: off})]:
        return ", ".join(needed)
    plain = {name: off for name, (off, _) in used.items()}
    return "under temperature or truncation" if len(used) > 1 and cures(tied, **plain) else None
