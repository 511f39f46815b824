"""The one place that decides a verdict. `verify` asks it again, of the signed report."""

from collections.abc import Collection, Iterator

from certify.comparison.accuracy import MIN_TOKENS, OPERATOR_CHECK
from certify.core.schema import ROLES
from certify.report.schema import Metrics, Report, Verdict

FAR = 0.15  # A mean gap between logprobs that 16-bit rounding does not reach.
DIFFERENCES = {
    "mismatched": "logprobs differ between generation and training",
    "processed_mismatched": "processed logprobs differ between generation and training",
    "rows_mismatched": "logits rows differ between generation and training",
    "generation_drift": "generation results changed with the schedule",
    "training_drift": "training results changed with the schedule",
}
GAPS = {
    "processed": " of the processed logprobs",
    "generation_drift": " between generation's schedules",
    "generation_processed_drift": " of the processed logprobs between generation's schedules",
    "training_drift": " between training's schedules",
    "training_processed_drift": " of the processed logprobs between training's schedules",
}


def judge(report: Report) -> tuple[Verdict, list[str]]:
    """Return the verdict that the report's findings support, and the reasons for it."""
    if report.error is not None:
        return "INCONCLUSIVE", [report.error]
    differences = list(_differences(report))
    failures = list(_wrong_values(report))
    doubts = list(_doubts(report))
    if differences and report.tolerance:
        failures += _exceeded(report)
        if report.rules_version > 1 and not report.tokens.non_finite:
            failures += _unmeasured(report)
    else:
        failures = differences + failures
    if failures:
        return "FAILED", [*_another_model(report), *failures, *doubts]
    if doubts:
        return "INCONCLUSIVE", doubts
    return ("WITHIN_TOLERANCE", differences) if differences else ("CERTIFIED", [])


def _another_model(report: Report) -> Iterator[str]:
    gap, side = report.metrics.mean_abs_diff or 0, report.sides.get("generation")
    if report.kind == "server" and side and gap > FAR:
        yield (
            f"the server may have another model: its logprobs are {gap:.2g} off on average, far "
            f"beyond rounding. It serves {side.settings.get('root') or side.settings.get('model')}"
            f", and model.name is {report.setting('model.name')}"
        )


def _differences(report: Report, leave_out: Collection[str] = ()) -> Iterator[str]:
    tokens, routing = report.tokens, report.routing
    for name, text in DIFFERENCES.items():
        count = 0 if name in leave_out else getattr(tokens, name)
        # Without temperature or truncation, the processed logprobs are the raw ones.
        if count and not (name == "processed_mismatched" and count == tokens.mismatched):
            yield f"{count:,} of {tokens.compared:,} {text}"
    if routing is not None and routing.flipped:
        yield f"{routing.flipped:,} of {routing.compared:,} choices of experts flipped"
    if report.precision is not None:
        yield from report.precision.differences()


def _exceeded(report: Report) -> Iterator[str]:
    gaps = {} if report.tokens.non_finite else report.gaps  # That is a failure of its own.
    # Without temperature or truncation, the processed logprobs would repeat each reason.
    distinct: list[Metrics] = []
    for gap, metrics in [("", report.metrics), *gaps.items()]:
        if metrics in distinct:
            continue
        distinct.append(metrics)
        for name, bound in report.tolerance.items():
            value = dict(metrics).get(name)
            if value is None or not isinstance(bound, int | float) or value > bound:
                yield f"{name}{GAPS.get(gap, '')} is {value}, beyond the tolerance of {bound}"


def _unmeasured(report: Report) -> Iterator[str]:
    """Logits rows, experts and formats have no size but that of the logprobs which they move."""
    if report.tokens.mismatched:
        return
    measured = {"processed_mismatched"} | {it for it, gap in report.gaps.items() if gap.max_ulp}
    # Drift counts processed logprobs too.
    measured |= {name.replace("_processed", "") for name in measured}
    for difference in _differences(report, leave_out=measured):
        yield f"{difference}, and no logprob shows by how much, so the tolerance does not cover it"


def _wrong_values(report: Report) -> Iterator[str]:
    if refit := next((refit for refit in report.refits if refit.differing), None):
        yield (
            f"after {refit.step} updates, {len(refit.differing):,} of {refit.tensors:,} tensors "
            f"differ between the sides, first {refit.differing[0]}"
        )
    yield from report.kernel_faults
    if report.tokens.non_finite:
        yield f"{report.tokens.non_finite:,} of {report.tokens.compared:,} logprobs are not finite"
    for check in report.accuracy:
        if check.limit is None:
            continue
        if check.error is None:
            yield f"the accuracy check's {check.logprobs} logprobs are not finite"
        elif check.error > check.limit:
            yield (
                f"the {check.logprobs} logprobs are not right: their mean error against float32 "
                f"is {check.error:.3g}, and the limit is {check.limit:.3g}"
            )
    for each in report.operator_accuracy:
        if each.excess > 1:
            place = each.operator + ("" if each.layer is None else f" in layer {each.layer}")
            error = "not finite" if each.error is None else f"{each.error:.3g}"
            yield (
                f"the result of {place} is not right: from the same inputs, its error against "
                f"float32 is {error}, and the limit is {each.limit:.3g}"
            )


def _doubts(report: Report) -> Iterator[str]:
    """Each way in which a pass would be empty."""
    if not report.tokens.compared:
        yield "no token was compared"
    for scenario in report.scenarios:
        if not scenario.tokens.compared:
            yield f"scenario {scenario.name} compared no token"
        # A dump's scenarios are its steps, and `unmet` names what in them cannot be compared.
        lead = (
            f"scenario {scenario.name} did not happen" if report.kind != "dump" else scenario.name
        )
        yield from (f"{lead}: {expectation}" for expectation in scenario.unmet)
    if report.kind != "dump":
        yield from _unproven_checks(report)
        yield from _unproven_kernels(report)
        yield from _unproven_steps(report)
        yield from _unproven_recipe(report)


def _unproven_checks(report: Report) -> Iterator[str]:
    control = report.control
    if control is None or not (control.mismatched and control.rows_mismatched):
        yield "the comparison did not see the control's planted difference"
    if report.config.get("accuracy") is not False and not report.accuracy:
        yield "the accuracy check did not run"
    listed = report.operator_accuracy or OPERATOR_CHECK in report.scope.not_covered
    if report.accuracy and report.scope.suite_version > 1 and not listed:
        yield "the accuracy check saw no operator"
    for check in report.accuracy:
        if check.limit is None:
            yield "the accuracy check has no limit: stock Transformers is not finite on this model"
        if check.tokens < MIN_TOKENS:
            yield f"the accuracy check had {check.tokens} tokens, and needs {MIN_TOKENS}"


def _unproven_kernels(report: Report) -> Iterator[str]:
    for role in ["training"] if report.kind == "server" else ROLES:
        side, asked = report.sides.get(role), report.config.get(role)
        if side is None or not isinstance(asked, dict):
            yield f"nothing is known of what ran on the {role} side"
            continue
        replaced = asked.get("kernels")
        calls = dict.fromkeys(replaced if isinstance(replaced, dict) else (), 0) | side.kernel_calls
        if asked.get("stack") == "invariant" and not calls:
            yield f"{role} called no invariant kernel"
        for operator, count in calls.items():
            if not count:
                yield f"{role} never called its {operator} kernel"
        for reduction in side.uncovered_reductions:
            yield f"{role} ran {reduction}, a reduction that the invariant stack does not cover"


def _unproven_recipe(report: Report) -> Iterator[str]:
    if report.precision is not None:
        yield from report.precision.doubts()
    elif report.setting("precision.recipe"):
        yield "nothing shows that the precision recipe was applied"


def _unproven_steps(report: Report) -> Iterator[str]:
    updates = [refit for refit in report.refits if refit.step]
    asked = report.config.get("steps")
    if isinstance(asked, int) and len(updates) < asked:
        yield f"only {len(updates)} of {asked} steps ran"
    for refit in updates:
        if not refit.moved:
            yield f"step {refit.step} moved no weight"
