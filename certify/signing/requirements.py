"""What a gate asks of an authentic report: a pass, at this commit, of the run that was meant."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from certify.config.schema import ROLES, Config
from certify.errors import UsageError
from certify.report.schema import Report, Scope

# These cannot weaken a run. `device` is held against the device that really ran.
NOT_COMPARED = {"timeout", "device", *(f"{role}.python" for role in ROLES)}
ABSENT = object()


@dataclass(frozen=True)
class Requirement:
    """KEY=VALUE, where KEY is a dotted path into the report's scope or the report itself."""

    path: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        path, _, value = text.partition("=")
        if not (path and value):
            raise UsageError(f"--require {text} is not KEY=VALUE, such as device=cuda.")
        root = path.partition(".")[0]
        if root in Scope.model_fields:
            return cls(f"scope.{path}", value)
        if root in Report.model_fields:
            return cls(path, value)
        names = ", ".join([*Scope.model_fields, *Report.model_fields])
        hint = f"Use config.{path}." if root in Config.model_fields else f"Start with: {names}."
        raise UsageError(f"--require {text}: a report has no {root}. {hint}")

    def unmet(self, document: Any) -> Iterator[str]:
        found = document
        for name in self.path.split("."):
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            found = found.get(name, ABSENT) if isinstance(found, dict) else ABSENT
        try:
            wanted = self.value if isinstance(found, str) else json.loads(self.value)
        except ValueError:
            wanted = self.value
        if not _same(found, wanted):
            yield f"{self.path} is {_spell(found)}, not {_spell(wanted)}"


TOLERATED = Requirement("verdict", "WITHIN_TOLERANCE")


@dataclass(frozen=True)
class Gate:
    commit: str | None = None
    config: Config | None = None
    requirements: tuple[Requirement, ...] = ()

    def __post_init__(self) -> None:
        # A short hash can be made to collide, and an empty one is a variable that was not set.
        if self.commit is not None and not re.fullmatch(
            "[0-9a-f]{40}|[0-9a-f]{64}", self.commit.lower()
        ):
            raise UsageError(
                f"--commit {self.commit!r} is not a full commit hash. Use `git rev-parse HEAD`."
            )

    def objections(self, report: Report) -> list[str]:
        """Every reason why `report` does not pass."""
        found = list(self._verdict(report))
        # WITHIN_TOLERANCE lowers the bar, which a CERTIFIED report still clears.
        requirements = [each for each in self.requirements if each != TOLERATED]
        if all(each.path != "kind" for each in requirements):
            requirements.append(Requirement("kind", "run"))
        document = report.model_dump()
        for requirement in requirements:
            found += requirement.unmet(document)
        if self.commit is not None:
            found += _other_source(report, self.commit.lower())
        if self.config is not None:
            found += _other_config(report, self.config)
        return found

    def _verdict(self, report: Report) -> Iterator[str]:
        if report.verdict == "WITHIN_TOLERANCE":
            if TOLERATED not in self.requirements:
                yield (
                    "the verdict is WITHIN_TOLERANCE, which is not bitwise. "
                    "To accept it, pass --require verdict=WITHIN_TOLERANCE"
                )
        elif report.verdict != "CERTIFIED":
            yield f"the verdict is {report.verdict}: {'; '.join(report.reasons)}"


def _other_source(report: Report, commit: str) -> Iterator[str]:
    source = report.provenance.source
    if source is None:
        yield "the run was made outside a repository, so its commit is unknown"
        return
    if source.commit != commit:
        yield f"the run was made at commit {source.commit}, not {commit}"
    if source.dirty:
        yield "the run was made in a dirty tree, with uncommitted changes or untracked files"


def _other_config(report: Report, config: Config) -> Iterator[str]:
    if report.kind != "run":
        yield f"a report of kind {report.kind} has no run's config to compare"
        return
    if config.device not in ("auto", report.scope.device):
        yield f"the run's device was {report.scope.device}, and the config asks for {config.device}"
    ran = _with_defaults(report.config, Config().model_dump(mode="json"))
    yield from _differences(ran, config.model_dump(mode="json"))


def _with_defaults(value: Any, default: Any) -> Any:
    """A key that an older report lacks did not exist yet, and so had its default."""
    if not (isinstance(value, dict) and isinstance(default, dict)):
        return value
    return default | {key: _with_defaults(item, default.get(key)) for key, item in value.items()}


def _differences(ran: Any, asked: Any, path: str = "") -> Iterator[str]:
    if path in NOT_COMPARED:
        return
    if isinstance(ran, dict) and isinstance(asked, dict):
        for key in asked | ran:
            inner = f"{path}.{key}" if path else key
            yield from _differences(ran.get(key, ABSENT), asked.get(key, ABSENT), inner)
    elif not _same(ran, asked):
        yield f"the run's {path} was {_spell(ran)}, and the config's is {_spell(asked)}"


def _same(first: object, second: object) -> bool:
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def _spell(value: object) -> str:
    return "absent" if value is ABSENT else f"{json.dumps(value):.200}"
