"""`certify kernels`: from a config to a verdict on each operator at each of the model's shapes."""

from collections.abc import Container
from typing import Any

from certify.core.errors import UsageError
from certify.core.schema import ROLES, Config, Role
from certify.core.wording import ranges
from certify.inputs.model import resolve_model
from certify.protocol import KernelWorker, Model
from certify.report.record import Record
from certify.running.checkers import checkers
from certify.running.display import Display

COMPLAINTS = {
    "repeats": "identical calls give different bits",
    "row counts": "bits at {values} rows differ from those at {most:,}",
    "large calls": "bits at {values} rows differ from those of the same rows in a small call",
    "positions": "bits change with a row's place in the batch",
    "strides": "bits change with the strides of the input",
    "neighbours": "bits change with the other rows",
    "columns": "bits change with the other columns of the weight",
    "decode": "decode differs from prefill",
    "chunks": "bits change with where a prefill is cut",
    "pages": "paged keys give other bits than packed ones",
}
SCHEDULES = "repeats", "row counts", "decode", "chunks"
MOST_RANGES = 8


class Timing(Record):
    rows: int
    seconds: float
    pytorch_seconds: float


class OperatorVerdict(Record):
    operator: str
    shape: str
    sides: list[Role]
    problems: list[str]
    rows: str = ""  # The row counts that were tried, or the tokens of a call over sequences.
    checks: dict[str, bool] = {}
    largest_call: int = 0  # The values in its largest argument or result.
    error: float | None = None  # Against float64. None if it is not finite.
    pytorch_error: float | None = None
    limit: float | None = None
    times: list[Timing] = []
    built_in_bits: bool | None = None  # Whether a replacement gives them.


class KernelGate(Record):
    passed: bool
    model: str
    dtype: str
    device: str
    device_name: str
    operators: list[OperatorVerdict]
    not_covered: list[str]


def check_kernels(config: Config, display: Display) -> KernelGate:
    model = resolve_model(config.model.model_copy(update={"weights": "synthetic"}))
    groups, not_covered = _distinct_sides(config), []
    for role in ROLES:
        if (stack := config.side(role).stack) != "invariant":
            not_covered.append(f"{role}'s {stack} kernels, which only its engine can call")
    if config.precision.recipe:
        not_covered.append(f"the MXFP8 products of {config.precision.recipe}")
    operators = []
    with checkers(config, model, list(groups), display) as sides:
        plans = {role: side.ask(KernelWorker.describe) for role, side in sides.items()}
        for role, plan in plans.items():
            if unused := sorted(config.side(role).kernels.keys() - plan["operators"]):
                raise UsageError(
                    f"{role}.kernels.{unused[0]} would not be checked: {config.model.name} has no "
                    "such operator. Choose a model that has, or remove it."
                )
        for role, side in sides.items():
            with display.stage(f"checking {role}", len(plans[role]["operators"]), "shapes"):
                operators += [
                    _judge(result, groups[role]) for result in side.ask(KernelWorker.check)
                ]
    wide = {each.operator for each in operators if each.largest_call > 2**31}
    if small := [it for it in dict.fromkeys(each.operator for each in operators) if it not in wide]:
        not_covered.append(f"calls past 2^31 values, where offsets may wrap: {', '.join(small)}")
    return KernelGate(
        passed=not any(operator.problems for operator in operators),
        model=config.model.name,
        dtype=config.precision.dtype,
        device=plan["device"],
        device_name=plan["device_name"],
        operators=operators,
        not_covered=not_covered,
    )


def sweep_replacements(config: Config, model: Model, display: Display) -> list[str]:
    """Where a replaced kernel's bits follow the schedule, in words.

    Inputs made to show another order of summation catch what a model's own round away. A kernel
    need take only what its engine gives it, so the other checks count for nothing here.
    """
    roles: list[Role] = [role for role in ROLES if config.side(role).kernels]
    with checkers(config, model, roles, display) as sides:
        results = [
            (role, it) for role, side in sides.items() for it in side.ask(KernelWorker.check, True)
        ]
    faults = [
        f"{role}'s {result['operator']} ({result['shape']}), called by itself: {complaint}"
        for role, result in results
        for complaint in _complaints(result.get("checks", {}), result.get("counts"), SCHEDULES)
    ]
    if not faults and (raised := next((it for _, it in results if "raised" in it), None)):
        raise UsageError(f"{raised['operator']} raised {raised['raised']:.300}")
    return faults


def _complaints(checks: dict[str, Any], counts: Any, wanted: Container[str]) -> list[str]:
    return [
        COMPLAINTS[check].format(values=_some(values - {None}), most=counts[-1])
        for check, values in checks.items()
        if values and check in wanted
    ]


def _distinct_sides(config: Config) -> dict[Role, list[Role]]:
    """Each side to check, and those that it stands for."""
    sides = {role: config.side(role) for role in ROLES}
    roles = [role for role, side in sides.items() if side.stack == "invariant" or side.kernels]
    if not roles:
        raise UsageError(
            "Neither side has stack=invariant or replaces a kernel, so there is nothing to check. "
            "An engine's own kernels are checked by `certify run`."
        )
    if config.generation == config.training:
        return {"generation": roles}
    return {role: [role] for role in roles}


def _judge(result: dict[str, Any], sides: list[Role]) -> OperatorVerdict:
    if "raised" in result:
        return OperatorVerdict(
            problems=[f"it raised {result.pop('raised'):.300}"], sides=sides, **result
        )
    counts, checks = result.pop("counts"), result.pop("checks")
    problems = _complaints(checks, counts, COMPLAINTS)
    if (error := result["error"]) is None:
        problems.append("its result is not finite")
    elif error > result["limit"]:
        problems.append(f"its error of {error:.3g} is above the limit of {result['limit']:.3g}")
    passes = {check: not values for check, values in checks.items()}
    return OperatorVerdict(
        sides=sides, problems=problems, rows=ranges(set(counts)), checks=passes, **result
    )


def _some(values: set[int]) -> str:
    parts = ranges(values).split(", ")
    return ", ".join(parts if len(parts) <= MOST_RANGES else [*parts[:4], "...", *parts[-3:]])
