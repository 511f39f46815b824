"""From a failing run to its `Divergence`: trace both sides, then take one operator apart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from certify.config.schema import ROLES, Config, Role
from certify.localising.difference import Difference, compare, first_difference, principal, spread
from certify.localising.failure import Failure, alone, first_failure
from certify.localising.replay import Trace, Untraceable
from certify.localising.trigger import observed_trigger, probed_trigger, varies
from certify.localising.vanishing import ALTERED, STALE, blame_prefix_cache, explain_vanishing
from certify.report.divergence import REPRODUCE, UNKNOWN, Divergence
from certify.running.jobs import Trial
from certify.running.sides import Sides

INPUTS = "divergence/{}.safetensors"
APART = "generation was traced against itself: it also differs from training, perhaps earlier"


def localise(sides: Sides, trials: Sequence[Trial], folder: Path | None) -> Divergence | None:
    """None if no bits differ. The operator's inputs are saved under `folder`."""
    failure = first_failure(trials, sides.config, sides.capabilities["generation"].forcing)
    if failure is None:
        return None
    try:
        traces = [trace for replay in failure.replays for trace in replay.observed(sides)]
    except Untraceable as error:
        return Divergence(layer=None, operator=UNKNOWN, notes=[str(error)])
    difference = first_difference(traces)
    if difference is None:
        found = explain_vanishing(sides, failure)
    else:
        found = _describe(sides, failure, difference, folder)
    return found.model_copy(
        update={"scenario": failure.trial.scenario.name, "reproduce": REPRODUCE}
    )


def _describe(
    sides: Sides, failure: Failure, difference: Difference, folder: Path | None
) -> Divergence:
    traces, point, example = difference.traces, difference.point, difference.example
    layers, operators = zip(*difference.operators(), strict=True)
    if len(set(layers)) > 1:
        note = "an engine's layers called no hook: run it without torch.compile to see inside them"
        return Divergence(layer=None, operator=UNKNOWN, notes=[note])
    operator, last_layer = principal(operators), traces[0].points[-1][0]
    if failure.stale and operator == "attention" and not _keys_were_seen(difference):
        return blame_prefix_cache("after an update", STALE)

    # The side that was traced last is still loaded, so it goes first.
    probes: dict[Role, dict[str, Any]] = {}
    inconsistent: set[Role] = set(failure.drift)
    for row, other in example[::-1], example:
        if (role := traces[row["trace"]].role) not in probes:
            probes[role] = _probe(sides, difference, operator, row, other)
            if varies(probes[role]) or _disagrees(sides, difference, row):
                inconsistent.add(role)

    if operator == "attention" and _cache_is_at_fault(difference, probes):
        return blame_prefix_cache("with a warm prefix cache", ALTERED)
    by_role = {traces[row["trace"]].role: traces[row["trace"]] for row in example}
    modules = {role: trace.about(point, "module") for role, trace in by_role.items()}
    return Divergence(
        layer=None if layers[-1] == last_layer else layers[-1],
        operator=_name_in_config(operators, sides.config),
        modules={role: path for role, path in modules.items() if path},
        fused=list(dict.fromkeys(operators)) if len(set(operators)) > 1 else [],
        request=int(example[0]["request"]),
        position=int(example[0]["position"]),
        rows_compared=len(difference.bad),
        rows_differing=int(difference.bad.sum()),
        spread=spread(traces),
        inconsistent=[role for role in ROLES if role in inconsistent],
        trigger=_trigger(failure, difference, probes, inconsistent),
        notes=_notes(difference, operator, by_role, probes) + [APART] * (len(failure.drift) == 1),
        inputs=_save(probes, folder) if folder else {},
        standalone=_standalone(probes) if folder else None,
    )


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


def _trigger(
    failure: Failure,
    difference: Difference,
    probes: dict[Role, dict[str, Any]],
    inconsistent: set[Role],
) -> str | None:
    for role in sorted(probes, key=lambda role: (not varies(probes[role]), role)):
        steady = len(inconsistent) < 2 and not failure.drift
        if trigger := probed_trigger(probes[role], other_is_steady=steady):
            return trigger
    if failure.trial.scenario.fresh_process:
        return "in a new process"
    if any(difference.traces[row["trace"]].occurrence(row) for row in difference.example):
        return "when a row is computed again, after preemption"
    if seen := observed_trigger(difference, [*inconsistent]):
        return seen
    if difference.traces[0].points[difference.point][1] == "processed":
        return "under temperature or truncation"
    return "with tied router scores" if failure.trial.scenario.tied_routers else None


def _notes(
    difference: Difference,
    operator: str,
    traces: dict[Role, Trace],
    probes: dict[Role, dict[str, Any]],
) -> list[str]:
    notes = []
    dtypes = {role: trace.about(difference.point, "dtype") for role, trace in traces.items()}
    if len(set(dtypes.values())) > 1:
        notes.append("its result is " + " and ".join(f"{d} in {r}" for r, d in dtypes.items()))
    if operator == "attention" and not _keys_were_seen(difference):
        notes.append("it read keys that were cached before the replay, which may be what differs")
    if operator in ("causal_conv", "mamba_scan"):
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
