"""From a failing run to its `Divergence`: trace both sides, then take one operator apart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from certify.core.schema import ROLES, Config, Role
from certify.localising import vanishing
from certify.localising.difference import Difference, compare, first_difference, principal, spread
from certify.localising.experiments import process_trigger, schedule_trigger, setting_trigger
from certify.localising.failure import Failure, alone, first_failure
from certify.localising.gross import GrossError, find_gross_error
from certify.localising.lengths import position_trigger
from certify.localising.pattern import observed_pattern
from certify.localising.replay import Untraceable
from certify.localising.trigger import accounts_for, probed_trigger, varies
from certify.report.divergence import REPRODUCE, UNKNOWN, Divergence
from certify.running.jobs import Exchange
from certify.running.sides import Sides

INPUTS = "divergence/{}.safetensors"
APART = "generation was traced against itself: it also differs from training, perhaps earlier"


def localise(sides: Sides, exchanges: Sequence[Exchange], folder: Path | None) -> Divergence | None:
    """None if no bits differ. The operator's inputs are saved under `folder`."""
    forcing = sides.capabilities["generation"].forcing
    failure = first_failure(exchanges, sides.config, forcing)
    if failure is None:
        return None
    try:
        # Any replay may refill a stale cache, so the failure's own go first.
        traces = [trace for replay in failure.replays for trace in replay.observed(sides)]
    except Untraceable as error:
        return Divergence(layer=None, operator=UNKNOWN, notes=[str(error)])
    difference, exchange = first_difference(traces), failure.exchange
    gross = None if failure.stale else find_gross_error(sides, exchanges, forcing)
    # Generation may drift by rounding in the very operator that parts the sides by far more.
    if gross and (failure.drift or not gross.starts_at(difference)):
        found, exchange = _describe_gross(sides.config, gross, difference), gross.exchange
    elif difference is None:
        found = vanishing.explain_vanishing(sides, failure)
    else:
        found = _describe(sides, failure, difference, folder)
        if gross:
            found = found.model_copy(update={"notes": [gross.note, *found.notes]})
    return found.model_copy(update={"scenario": exchange.scenario.name, "reproduce": REPRODUCE})


def _place(config: Config, difference: Difference) -> Divergence:
    traces, example = difference.traces, difference.example
    layers, operators = zip(*difference.operators(), strict=True)
    if len(set(layers)) > 1:
        note = "an engine's layers called no hook: run it without torch.compile to see inside them"
        return Divergence(layer=None, operator=UNKNOWN, notes=[note])
    modules = {
        role: it.about(difference.point, "module") for role, it in difference.by_role.items()
    }
    return Divergence(
        layer=None if layers[-1] == traces[0].points[-1][0] else layers[-1],
        operator=_name_in_config(operators, config),
        modules={role: path for role, path in modules.items() if path},
        fused=list(dict.fromkeys(operators)) if len(set(operators)) > 1 else [],
        request=int(example[0]["request"]),
        position=int(example[0]["position"]),
    )


def _describe_gross(config: Config, gross: GrossError, first: Difference | None) -> Divergence:
    """Its inputs already differ by rounding, so no experiment on its bits would mean anything."""
    found = _place(config, gross.difference)
    notes = [gross.note, *found.notes]
    if (
        first
        and not gross.starts_at(first)
        and (small := _place(config, first)).operator != UNKNOWN
    ):
        layer = "" if small.layer is None else f" in layer {small.layer}"
        notes.append(
            f"this is the first large difference: bits also differ at {small.operator}{layer}"
        )
    return found.model_copy(update={"notes": notes})


def _describe(
    sides: Sides, failure: Failure, difference: Difference, folder: Path | None
) -> Divergence:
    traces, example = difference.traces, difference.example
    if (found := _place(sides.config, difference)).operator == UNKNOWN:
        return found
    operator = principal([name for _, name in difference.operators()])
    if failure.stale and operator == "attention" and not _keys_were_seen(difference):
        return vanishing.blame_stale_keys(sides, failure)

    # The side that was traced last is still loaded, so it goes first.
    probes: dict[Role, dict[str, Any]] = {}
    inconsistent: set[Role] = set(failure.drift)
    for row, other in example[::-1], example:
        if (role := traces[row["trace"]].role) not in probes:
            probes[role] = _probe(sides, difference, operator, row, other)
            if varies(probes[role]) or _disagrees(sides, difference, row):
                inconsistent.add(role)

    notes = _notes(difference, operator, probes) + [APART] * (len(failure.drift) == 1)
    pattern = observed_pattern(difference, [*inconsistent])
    trigger = _probed(probes, steady=len(inconsistent) < 2 and not failure.drift)
    trigger = trigger or _replayed(sides, failure, difference, inconsistent, bool(pattern))
    if operator == "attention" and _cache_is_at_fault(difference, probes):
        return vanishing.blame_prefix_cache(trigger, vanishing.ALTERED)
    if pattern and not trigger:
        notes.append(f"the traced rows differ only {pattern}, which may be a coincidence")
    facts = {
        "rows_compared": len(difference.bad),
        "rows_differing": int(difference.bad.sum()),
        "spread": spread(traces),
        "inconsistent": [role for role in ROLES if role in inconsistent],
        "trigger": trigger,
        "notes": notes,
        "inputs": _save(probes, folder) if folder else {},
        "standalone": _standalone(probes) if folder else None,
    }
    return found.model_copy(update=facts)


def _probe(
    sides: Sides, difference: Difference, operator: str, row: np.void, other: np.void
) -> dict[str, Any]:
    """Replay up to the row's pass, where the worker calls its operator again in other ways."""
    trace = difference.traces[row["trace"]]
    logits = trace.at(len(trace.points) - 3)
    focus = {
        "point": difference.point,
        "operator": operator,
        "request": int(row["request"]),
        "position": int(row["position"]),
        "occurrence": trace.occurrence(row),
        "other_rows": int(other["rows"]),
        "digest": int(np.append(logits["hash"][_same_row(logits, row)], 0)[0]),
    }
    again = trace.until(row).focused(sides, focus)
    findings = [rank["findings"] for rank in again.ranks if rank["findings"]]
    findings.sort(key=lambda it: (not varies(it), not it.get("deviates")))
    return findings[0] if findings else {}


def _same_row(rows: Any, row: np.void) -> Any:
    return (rows["request"] == row["request"]) & (rows["position"] == row["position"])


def _disagrees(sides: Sides, difference: Difference, row: np.void) -> bool:
    """Whether the row's side gives two results at this point, once the row has also run alone."""
    trace, point = difference.traces[row["trace"]], difference.point
    own = [each for each in difference.traces if each.role == trace.role]
    if compare(own, point).bad.any():
        return True
    sequence = trace.sequences[int(row["request"])]
    own += alone(trace.role, trace.replay, sequence, int(row["position"])).observed(sides)
    found = first_difference(own, last=point)
    return found is not None and found.point == point


def _keys_were_seen(difference: Difference) -> bool:
    """Whether each side computed the row's first key during the replay, or read it from before."""
    for row in difference.example:
        trace = difference.traces[row["trace"]]
        own = [each for each in difference.traces if each.role == trace.role]
        firsts = {
            each.sequences[request][0]
            for each in own
            for rank in each.ranks
            for _, request, _ in rank["rows"][rank["rows"][:, 2] == 0].tolist()
        }
        if trace.sequences[int(row["request"])][0] not in firsts:
            return False
    return True


def _is_sound(findings: dict[str, Any]) -> bool:
    return findings.get("deviates") is False and not varies(findings)


def _cache_is_at_fault(difference: Difference, probes: dict[Role, dict[str, Any]]) -> bool:
    """Attention is sound on what it was given, and the row's first keys came from the cache."""
    return all(map(_is_sound, probes.values())) and any(
        difference.traces[row["trace"]].first_position(int(row["request"])) > 0
        for row in difference.example
    )


def _probed(probes: dict[Role, dict[str, Any]], steady: bool) -> str | None:
    for role in sorted(probes, key=lambda role: (not varies(probes[role]), role)):
        other = next((probes[each] for each in probes if each != role), None)
        if accounts_for(probes[role], other) and (trigger := probed_trigger(probes[role], steady)):
            return trigger
    return None


def _replayed(
    sides: Sides, failure: Failure, difference: Difference, suspects: set[Role], patchy: bool
) -> str | None:
    """Two steady sides that differ throughout have no trigger, and are spared most replays."""
    if trigger := process_trigger(sides, failure, [*suspects] or ROLES):
        return trigger
    for row, other in difference.example, difference.example[::-1]:
        suspect = difference.traces[row["trace"]].role in suspects or (patchy and not suspects)
        if suspect and (trigger := schedule_trigger(sides, difference, row, other)):
            return trigger
    if patchy and (trigger := position_trigger(sides, difference)):
        return trigger
    return setting_trigger(sides, failure, difference)


def _notes(difference: Difference, operator: str, probes: dict[Role, dict[str, Any]]) -> list[str]:
    notes, traces = [], difference.by_role
    dtypes = {role: trace.about(difference.point, "dtype") for role, trace in traces.items()}
    if len(set(dtypes.values())) > 1:
        notes.append("its result is " + " and ".join(f"{d} in {r}" for r, d in dtypes.items()))
    if operator == "attention" and not _keys_were_seen(difference):
        notes.append("it read keys that were cached before the replay, which may be what differs")
    if operator in ("causal_conv", "mamba_scan", "delta_rule"):
        notes.append("it carries a state from row to row, so an earlier row may be the cause")
    for role, findings in probes.items():
        if findings.get("deviates"):
            notes.append(f"{role}'s kernel does not give the built-in's bits on these inputs")
        if "error" in findings:
            notes.append(f"calling it again in {role} raised {findings['error']:.200}")
    if len(probes) == 2 and all(map(_is_sound, probes.values())):
        notes.append("both kernels give the built-in's bits: compare the weights and the arguments")
    return notes


def _name_in_config(operators: Sequence[str], config: Config) -> str:
    """Of several operators seen as one, the built-in ones are the same on two invariant sides."""
    replaced = {name for role in ROLES for name in config.side(role).kernels}

    def doer(operator: str) -> str:
        """A replaced `linear` does the work of the operators that would have fused it."""
        fuses = operator == "grouped_linear" or (
            operator == "row_parallel_linear" and config.row_slices == 1
        )
        return "linear" if fuses and "linear" in replaced and operator not in replaced else operator

    suspects = replaced.intersection(map(doer, operators))
    if len(suspects) == 1 and all(config.side(role).stack == "invariant" for role in ROLES):
        return suspects.pop()
    return doer(principal(operators))


def _standalone(probes: dict[Role, dict[str, Any]]) -> Role | None:
    """A side whose saved call is enough: it varies, or the other side's kernel is unlike it."""
    kernels = {role: findings for role, findings in probes.items() if findings.get("kernel")}
    deviating = [role for role, findings in kernels.items() if findings["deviates"]]
    lone = deviating if len(kernels) == 2 and len(deviating) == 1 else []
    return next(iter([role for role in kernels if varies(kernels[role])] + lone), None)


def _save(probes: dict[Role, dict[str, Any]], folder: Path) -> dict[Role, str]:
    files = {role: INPUTS.format(role) for role in ROLES if "inputs" in probes.get(role, {})}
    for role, name in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(probes[role]["inputs"])
    return files
