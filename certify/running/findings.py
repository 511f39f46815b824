"""What a run has found so far. A run that is cut short still reports all of it."""

import hashlib
import json
import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from certify.config.schema import ROLES, Config, Role
from certify.protocol import SideFacts
from certify.report.build import build_report
from certify.report.evidence import Evidence, Pair
from certify.report.provenance import repository_state
from certify.report.schema import Accuracy, Control, Provenance, Report, Scope, SideRecord, Source


@dataclass
class Findings:
    config: Config
    source: Source | None = field(default_factory=lambda: repository_state(Path.cwd()))
    pairs: list[Pair] = field(default_factory=list)
    scenarios: list[dict[str, Any]] = field(default_factory=list)
    control: Control | None = None
    accuracy: list[Accuracy] = field(default_factory=list)
    sides: dict[str, SideRecord] = field(default_factory=dict)
    substitutions: list[str] = field(default_factory=list)
    not_covered: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    editable_installs: dict[str, Source | None] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    error: str | None = None

    def __post_init__(self) -> None:
        model = self.config.model
        if model.weights == "synthetic":
            self.substitutions.append(f"synthetic weights (seed {model.seed})")
        if model.layers is not None:
            self.substitutions.append(f"only the first {model.layers} layers")
        for role in ROLES:
            for operator, target in self.config.side(role).kernels.items():
                self.substitutions.append(f"{role}: {operator} replaced by {target}")
        if not self.config.accuracy:
            self.not_covered["accuracy"] = "switched off in the config"

    def add_digest(self, name: str, value: object) -> None:
        self.digests[name] = hashlib.sha256(json.dumps(value).encode()).hexdigest()

    def add_side(self, role: Role, facts: SideFacts) -> None:
        record = asdict(facts)
        self.substitutions += [f"{role}: {text}" for text in record.pop("substitutions")]
        self.sides[role] = SideRecord(**record)

    def conclude(self, timings: dict[str, float]) -> tuple[Report, Evidence]:
        source = self.source
        if source is not None and repository_state(Path.cwd()) != source:
            source = Source(commit=source.commit, dirty=True)  # It changed while we ran.
        evidence = Evidence.from_pairs(self.pairs)
        report = build_report(
            evidence,
            self.scenarios,
            kind="run",
            error=self.error,
            scope=Scope(
                device="+".join(sorted({side.device for side in self.sides.values()})) or None,
                substitutions=self.substitutions,
                not_covered=self.not_covered,
                weights_digest=self.digests.get("weights"),
            ),
            control=self.control,
            accuracy=self.accuracy,
            sides=self.sides,
            config=self.config.model_dump(mode="json"),
            provenance=Provenance(
                source=source,
                editable_installs=self.editable_installs,
                versions={
                    "logprob-certify": metadata.version("logprob-certify"),
                    "python": platform.python_version(),
                    "platform": platform.platform(),
                },
                digests=self.digests,
                environment=self.environment,
            ),
            timings={name: round(seconds, 2) for name, seconds in timings.items()},
        )
        return report, evidence
