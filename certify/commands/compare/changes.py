"""What differs between two reports, and which differences make their bits incomparable."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import JsonValue

from certify.core.maps import leaves
from certify.report.bench import Spread
from certify.report.record import Record
from certify.report.schema import Report, SideRecord, Source
from certify.signing.asked import ran_config

Group = Literal[
    "inputs",
    "kernels",
    "config",
    "settings",
    "versions",
    "hardware",
    "environment",
    "source",
    "scope",
    "calls",
]

# With another of these, equal bits are not to be expected.
INPUT_DIGESTS = {"weights", "prompts", "config.precision.recipe"}
INPUT_SETTINGS = ("sampling.", "precision.")
OTHER_SETTINGS = {"sampling.max_new_tokens", "precision.recipe"}
# Groups that can move bits, likeliest first, less the keys that cannot.
CAUSES = ("kernels", "config", "settings", "versions", "hardware", "environment", "source")
HARDWARE = {"device", "device_name", "ranks", "collectives"}
HARMLESS = {"timeout", "explain", "accuracy", "suite", "steps", "tolerance", "prompts", "bench"}


class Change(Record):
    group: Group
    key: str
    before: JsonValue  # None where that run has no such key.
    after: JsonValue

    @property
    def is_input(self) -> bool:
        if self.group == "config":
            return self.key.startswith(INPUT_SETTINGS) and self.key not in OTHER_SETTINGS
        return self.group == "inputs" and self.key in INPUT_DIGESTS | {"kind"}

    @property
    def edits(self) -> bool:
        return None not in (self.before, self.after)

    @property
    def can_move_bits(self) -> bool:
        if self.group == "kernels" and "/" in self.key and not self.edits:
            return False  # A file comes or goes with an edit to another, or with the config.
        return self.group in CAUSES and self.key.partition(".")[0] not in HARMLESS


class StageTime(Record):
    stage: str
    before: float
    after: float


class TaxChange(Record):
    """The tax against stock, for the same work at the same size."""

    name: str
    before: Spread | None
    after: Spread | None


def changes(before: Report, after: Report) -> list[Change]:
    old, new = _facts(before), _facts(after)
    return [
        change
        for group in new
        for change in _for_both_sides(list(_differences(group, old[group], new[group])))
    ]


def timings(before: Report, after: Report) -> list[StageTime]:
    return [
        StageTime(stage=stage, before=before.timings[stage], after=seconds)
        for stage, seconds in after.timings.items()
        if stage in before.timings
    ]


def taxes(before: Report, after: Report) -> list[TaxChange]:
    old, new = (
        {it.name: it.tax.get("stock") for it in report.bench.measurements} if report.bench else {}
        for report in (before, after)
    )
    return [TaxChange(name=name, before=old.get(name), after=new.get(name)) for name in old | new]


def _facts(report: Report) -> dict[Group, dict[str, Any]]:
    provenance, scope = report.provenance, report.scope
    weights_version = (
        scope.weights_version if report.setting("model.weights") == "synthetic" else None
    )

    def each_side(name: str) -> dict[str, Any]:
        return {role: getattr(side, name) for role, side in report.sides.items()}

    return {
        "inputs": {"kind": report.kind, "weights": scope.weights_digest}
        | {"suite_version": scope.suite_version, "weights_version": weights_version}
        | provenance.digests,
        "kernels": {role: _kernels(side) for role, side in report.sides.items()},
        "config": ran_config(report),
        "settings": each_side("settings"),
        "versions": provenance.versions | each_side("versions"),
        "hardware": {
            role: side.model_dump(include=HARDWARE) for role, side in report.sides.items()
        },
        "environment": provenance.environment,
        "source": {"commit": _commit(provenance.source)}
        | {name: _commit(source) for name, source in provenance.editable_installs.items()},
        "scope": dict.fromkeys(scope.substitutions, "substituted")
        | dict.fromkeys((scenario.name for scenario in report.scenarios), "covered")
        | dict.fromkeys(scope.unlike_a_job, "unlike a job")
        | dict.fromkeys(scope.not_covered, "not covered"),
        "calls": each_side("kernel_calls"),
    }


def _kernels(side: SideRecord) -> dict[str, str]:
    """Less the built-in back end of the device that did not run."""
    unused = {"cpu": ("built-in/gpu/",), "cuda": ("built-in/cpu/",)}.get(side.device, ())
    return {name: it for name, it in side.kernel_sources.items() if not name.startswith(unused)}


def _commit(source: Source | None) -> str | None:
    return None if source is None else source.commit + "-dirty" * source.dirty


def _differences(group: Group, before: Any, after: Any) -> Iterator[Change]:
    old, new = ({".".join(key): it for key, it in leaves(tree)} for tree in (before, after))
    for key in old | new:
        if old.get(key) != new.get(key):
            yield Change(group=group, key=key, before=old.get(key), after=new.get(key))


def _for_both_sides(found: list[Change]) -> Iterator[Change]:
    """The same change on each side becomes one, under `both.`."""
    values = {change.key: (change.before, change.after) for change in found}
    for change in found:
        role, _, rest = change.key.partition(".")
        other = {"generation": "training", "training": "generation"}.get(role)
        if other is None or values.get(f"{other}.{rest}") != values[change.key]:
            yield change
        elif role == "generation":
            yield change.model_copy(update={"key": f"both.{rest}"})
