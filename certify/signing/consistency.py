"""A report says some things twice. `sign` refuses one in which the two disagree."""

from collections.abc import Iterator

from pydantic import ValidationError

from certify.comparison.build import config_digest
from certify.core.schema import ROLES, Layout
from certify.report.read import InvalidReport
from certify.report.schema import Report

# A scenario that a finished run lists, as run or as not covered, in these suites and no other.
MARKS = {"fresh-process": ("standard", "full"), "whole-context": ("full",)}


def require_consistent(report: Report) -> None:
    for contradiction in _contradictions(report):
        raise InvalidReport(
            f"the report contradicts itself: {contradiction}. Sign it as the run wrote it."
        )


def _contradictions(report: Report) -> Iterator[str]:
    if (report.verdict == "CERTIFIED") == bool(report.reasons):
        yield f"the verdict is {report.verdict}, with {len(report.reasons)} reasons against it"
    if (report.kind == "server") != (report.setting("generation.url") is not None):
        yield f"the kind is {report.kind}, which does not go with config.generation.url"
    if report.kind != "dump":
        yield from _devices(report)
        yield from _suite(report)
        yield from _substitutions(report)
        yield from _accuracy(report)
    elif report.sides or report.scope.device:
        yield "the kind is dump, and a dump has no sides and no device"
    weights = report.scope.weights_digest
    if report.provenance.digests.get("weights", weights) != weights:
        yield "scope.weights_digest is not provenance.digests.weights"
    # The fields that came with the second rules come together.
    if report.rules_version == 1:
        if report.config_digest or report.provenance.imports is not None:
            yield "rules_version is 1, and the report has the fields of a later one"
    elif report.config_digest != config_digest(report):
        yield "config_digest is not that of the config"


def _devices(report: Report) -> Iterator[str]:
    device, asked = report.scope.device, report.setting("device")
    ran = "+".join(sorted({side.device for side in report.sides.values()})) or None
    if device != ran:
        yield f"scope.device is {device}, and the sides ran on {ran}"
    if ran and asked not in (None, "auto", ran.removesuffix("+server")):
        yield f"config.device is {asked}, and the sides ran on {ran}"
    for role, side in report.sides.items():
        if side.device == "cuda" and any("cpu" in rank.split() for rank in side.ranks):
            yield f"sides.{role}.device is cuda, and its ranks ran on the CPU"
        try:
            ranks = Layout.model_validate(report.setting(f"{role}.layout") or {}).ranks
        except ValidationError:
            yield f"config.{role}.layout is no layout"
            continue
        if side.ranks and side.device != "server" and len(side.ranks) != ranks:
            yield f"config.{role}.layout has {ranks} ranks, and {len(side.ranks)} ran"


def _suite(report: Report) -> Iterator[str]:
    suite = report.setting("suite")
    listed = {it.name for it in report.scenarios} | report.scope.not_covered.keys()
    for scenario, suites in MARKS.items():
        if scenario in listed and suite not in suites:
            yield f"config.suite is {suite}, which has no scenario {scenario}"
        if scenario not in listed and suite in suites and report.error is None:
            yield f"config.suite is {suite}, and its scenario {scenario} is not listed"


def _substitutions(report: Report) -> Iterator[str]:
    layers = report.setting("model.layers")
    called_for = {
        "synthetic weights": report.setting("model.weights") == "synthetic",
        "only the first ": layers is not None,
        f"only the first {layers} layers": layers is not None,
        "router replay": bool(report.setting("router_replay")),
    }
    for start, wanted in called_for.items():
        if any(it.startswith(start) for it in report.scope.substitutions) != wanted:
            yield f"the config and scope.substitutions disagree on {start.strip()!r}"
    for role in ROLES:
        kernels = report.setting(f"{role}.kernels")
        for operator, target in kernels.items() if isinstance(kernels, dict) else ():
            if f"{role}: {operator} replaced by {target}" not in report.scope.substitutions:
                yield f"the config replaces {role}'s {operator}, which scope.substitutions lacks"


def _accuracy(report: Report) -> Iterator[str]:
    switched_off = report.setting("accuracy") is False
    if switched_off and (report.accuracy or "accuracy" not in report.scope.not_covered):
        yield "config.accuracy is false, and the report does not list that check as skipped"
