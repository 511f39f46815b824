"""When one run says nothing of another."""

from collections.abc import Iterator

from certify.commands.compare.changes import changes
from certify.core.schema import ROLES
from certify.report.schema import Report

# A failure belongs to these. Under others, a pass does not show that it is gone.
SETUP = (
    "placement",
    "router_replay",
    "lora",
    *(f"{side}.{key}" for side in (*ROLES, "both") for key in ("engine", "layout")),
)


def other_versions(before: Report, after: Report) -> dict[str, str]:
    """By field: what `certify` itself changed between the runs, which is no kernel's doing."""
    subjects = {"suite_version": "the suite's version"}
    if before.setting("model.weights") == after.setting("model.weights") == "synthetic":
        subjects["weights_version"] = "the synthetic weights' version"
    old, new = dict(before.scope), dict(after.scope)
    return {
        name: f"{subject} ({name}) changed from {old[name]} to {new[name]}"
        for name, subject in subjects.items()
        if old[name] != new[name]
    }


def other_inputs(before: Report, after: Report) -> list[str]:
    """Why these two runs' bits say nothing of each other."""
    reports = {"earlier": before, "later": after}
    if empty := [name for name, report in reports.items() if not report.tokens.compared]:
        return [f"the {name} run compared no token" for name in empty]
    if before.bits_digest == after.bits_digest:
        return []
    if weights := other_versions(before, after).get("weights_version"):
        return [weights]
    return [f"the runs differ in {it.key}" for it in changes(before, after) if it.is_input]


def not_retried(before: Report, after: Report) -> Iterator[str]:
    """What the earlier run may have failed on, and the later one did not try."""
    if before.scope.device and before.scope.device != after.scope.device:
        yield "the runs differ in device"
    changed = [it.key for it in changes(before, after) if it.group == "config"]
    for key in SETUP:
        if any(f"{it}.".startswith(f"{key}.") for it in changed):
            yield f"the runs differ in {key}"
    if before.accuracy and not after.accuracy:
        yield "the later run has no accuracy check"
    refitted = {refit.step for refit in after.refits}
    for refit in before.refits:
        if refit.differing and refit.step not in refitted:
            yield f"the later run has no refit at step {refit.step}"
    compared = {(it.name, it.step): it.tokens.compared for it in after.scenarios}
    for it in before.scenarios:
        bad = it.tokens.differ or it.tokens.non_finite
        if bad and compared.get((it.name, it.step), 0) < it.tokens.compared:
            yield f"the later run has fewer tokens of scenario {it.name}, which failed, or none"


def dropped_scenarios(before: Report, after: Report) -> list[str]:
    kept = {it.name for it in after.scenarios}
    return list(dict.fromkeys(it.name for it in before.scenarios if it.name not in kept))
