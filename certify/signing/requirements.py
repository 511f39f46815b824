"""What a gate asks of an authentic report: a pass, at this commit, of the run that was meant."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from certify.core.errors import UsageError
from certify.core.schema import Config
from certify.report.schema import Report, Scope
from certify.signing.asked import ABSENT, AskedRun, same, spell
from certify.signing.bounds import TaxBound
from certify.signing.origins import left_open, other_versions

THIS_TOOL = "logprob-certify"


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
        if not same(found, wanted):
            yield f"{self.path} is {spell(found)}, not {spell(wanted)}"


TOLERATED = Requirement("verdict", "WITHIN_TOLERANCE")


@dataclass(frozen=True)
class Gate:
    commit: str | None = None
    asked: AskedRun | None = None
    requirements: tuple[Requirement, ...] = ()
    bounds: tuple[TaxBound, ...] = ()

    def __post_init__(self) -> None:
        require_full_hash("--commit", self.commit)

    def objections(self, report: Report) -> list[str]:
        """Every reason why `report` does not pass."""
        found = list(self._verdict(report))
        # WITHIN_TOLERANCE lowers the bar, which a CERTIFIED report still clears.
        requirements = [each for each in self.requirements if each != TOLERATED]
        if all(each.path != "kind" for each in requirements):
            if report.kind == "server":
                found.append(
                    "the report is of a running server, whose weights and code were not seen. "
                    "To accept it, pass --require kind=server"
                )
            else:
                requirements.append(Requirement("kind", "run"))
        document = report.model_dump()
        for requirement in requirements:
            found += requirement.unmet(document)
        if self.commit is not None:
            found += other_source(report, self.commit)
            found += self._dirty_installs(report)
        if self.asked is not None:
            found += self.asked.differences(report)
        found += dict.fromkeys(it for bound in self.bounds for it in bound.unmet(report))
        return found

    def caveats(self, report: Report) -> Iterator[str]:
        """What a pass leaves open."""
        if self.commit is not None:
            for name, source in report.provenance.editable_installs.items():
                if source is None or source.dirty:
                    yield f"no commit describes the editable install of {name}"
            yield from left_open(report)
        if self.asked is not None:
            yield from self.asked.caveats

    def _dirty_installs(self, report: Report) -> Iterator[str]:
        """The tool is not the code under test, unless its repository is the source."""
        for name, source in report.provenance.editable_installs.items():
            accepted = Requirement(f"provenance.editable_installs.{name}.dirty", "true")
            if source and source.dirty and name != THIS_TOOL and accepted not in self.requirements:
                yield (
                    f"{name} was installed as editable, from a dirty tree. "
                    f"To accept that, pass --require {accepted.path}=true"
                )

    def _verdict(self, report: Report) -> Iterator[str]:
        if report.verdict == "WITHIN_TOLERANCE":
            if TOLERATED not in self.requirements:
                yield (
                    "the verdict is WITHIN_TOLERANCE, which is not bitwise. "
                    "To accept it, pass --require verdict=WITHIN_TOLERANCE"
                )
        elif report.verdict != "CERTIFIED":
            yield f"the verdict is {report.verdict}: {'; '.join(report.reasons)}"


def require_full_hash(option: str, commit: str | None) -> None:
    """A short hash can be made to collide, and an empty one is a variable that was not set."""
    if commit is not None and not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit.lower()):
        raise UsageError(
            f"{option} {commit!r} is not a full commit hash. Use `git rev-parse HEAD`."
        )


def other_source(report: Report, commit: str) -> Iterator[str]:
    source = report.provenance.source
    if source is None:
        yield "the run was made outside a repository, so its commit is unknown"
        return
    if source.commit != commit.lower():
        yield f"the run was made at commit {source.commit}, not {commit}"
    if source.dirty:
        yield "the run was made in a dirty tree, with uncommitted changes or untracked files"
    yield from other_versions(report)
