"""What a run has found so far. A run that is cut short still reports all of it."""

import os
import platform
from collections import Counter
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from certify.comparison.bits import Comparison
from certify.comparison.build import build_report
from certify.core.schema import ROLES, Config, Role
from certify.inputs.model import SYNTHETIC_WEIGHTS_VERSION
from certify.protocol import SideFacts
from certify.report import schema
from certify.report.bench import Bench
from certify.report.checkout import Checkout
from certify.report.divergence import Divergence
from certify.report.evidence import Evidence, Pair
from certify.report.imports import loaded_modules, merge_imports, trace_imports
from certify.report.precision import PrecisionAudit
from certify.report.provenance import allowed_environment, repository_state
from certify.report.schema import Accuracy, Control, Import, OperatorAccuracy, Report, Source
from certify.running.jobs import Exchange
from certify.scenarios.suites import SUITE_VERSION


@dataclass
class Findings:
    config: Config
    source: Source | None = field(default_factory=lambda: repository_state(Path.cwd()))
    pairs: list[Pair] = field(default_factory=list)
    scenarios: list[dict[str, Any]] = field(default_factory=list)
    control: Control | None = None
    accuracy: list[Accuracy] = field(default_factory=list)
    operator_accuracy: list[OperatorAccuracy] = field(default_factory=list)
    kernel_faults: list[str] = field(default_factory=list)
    routing: schema.RoutingFlips | None = None
    refits: list[schema.Refit] = field(default_factory=list)
    precision: PrecisionAudit | None = None
    divergence: Divergence | None = None
    bench: Bench | None = None
    sides: dict[str, schema.SideRecord] = field(default_factory=dict)
    substitutions: list[str] = field(default_factory=list)
    not_covered: dict[str, str] = field(default_factory=dict)
    unlike_a_job: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    editable_installs: dict[str, Source | None] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=lambda: allowed_environment(os.environ))
    imports: dict[str, list[Import]] = field(default_factory=dict)  # Of all of a side's ranks.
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
        if self.config.router_replay:
            self.substitutions.append("router replay: training took generation's experts")
        if not self.config.accuracy:
            self.not_covered["accuracy"] = "switched off in the config"

    def add_exchange(self, exchange: Exchange, step: int) -> None:
        self.pairs += exchange.pairs(len(self.scenarios), step)
        self.scenarios.append(exchange.describe() | {"step": step})
        compared, flipped = exchange.routing_flips()
        if compared:
            so_far = (self.routing.compared, self.routing.flipped) if self.routing else (0, 0)
            self.routing = schema.RoutingFlips(
                compared=so_far[0] + compared,
                flipped=so_far[1] + flipped,
                replayed=self.config.router_replay,
            )

    def differ(self, step: int) -> bool:
        evidence = Evidence.from_pairs(pair for pair in self.pairs if pair.step == step)
        return Comparison(evidence).tokens().differ

    def add_side(self, role: Role, loads: list[list[SideFacts]]) -> None:
        """Merge the facts of every rank, of every time that the side was loaded."""
        every, ranks = [facts for load in loads for facts in load], loads[0]
        calls: Counter[str] = Counter()
        for facts in every:
            calls.update(facts.kernel_calls)
        notes = [text for facts in every for text in facts.substitutions]
        if len(ranks) > 1 and ranks[0].collectives == "gloo":
            why = "run on the CPU" if ranks[0].device == "cpu" else "share a GPU"
            notes.append(f"{len(ranks)} ranks {why}, and use gloo instead of NCCL")
        self.substitutions += [f"{role}: {text}" for text in notes]
        self.unlike_a_job += [f"{role}: {text}" for facts in every for text in facts.unlike_a_job]
        self.not_covered |= every[-1].not_covered
        self.imports[role] = [it for facts in every for it in facts.imports.values()]
        self.sides[role] = schema.SideRecord(
            device="+".join(sorted({facts.device for facts in every})),
            device_name=ranks[0].device_name,
            versions=ranks[0].versions,
            kernel_sources=ranks[0].kernel_sources,
            kernel_calls=calls,
            uncovered_reductions=sorted(
                {it for facts in every for it in facts.uncovered_reductions}
            ),
            ranks=[f"{facts.location} ({facts.device_name})" for facts in ranks],
            collectives=ranks[0].collectives,
            settings=ranks[0].settings,
        )

    def conclude(self, timings: dict[str, float]) -> tuple[Report, Evidence]:
        source = self.source
        if source is not None and repository_state(Path.cwd()) != source:
            source = Source(commit=source.commit, dirty=True)  # It changed while we ran.
        evidence = Evidence.from_pairs(self.pairs)
        synthetic = self.config.model.weights == "synthetic"
        report = build_report(
            evidence,
            self.scenarios,
            kind="run" if self.config.generation.url is None else "server",
            error=self.error,
            scope=schema.Scope(
                device="+".join(sorted({side.device for side in self.sides.values()})) or None,
                substitutions=list(dict.fromkeys(self.substitutions)),
                not_covered=self.not_covered,
                unlike_a_job=list(dict.fromkeys(self.unlike_a_job)),
                weights_digest=self.digests.get("weights"),
                suite_version=SUITE_VERSION,
                weights_version=SYNTHETIC_WEIGHTS_VERSION if synthetic else None,
            ),
            control=self.control,
            accuracy=self.accuracy,
            operator_accuracy=self.operator_accuracy,
            kernel_faults=self.kernel_faults,
            routing=self.routing,
            refits=self.refits,
            precision=self.precision,
            divergence=self.divergence,
            bench=self.bench,
            sides=self.sides,
            config=self.config.model_dump(mode="json"),
            provenance=schema.Provenance(
                source=source,
                editable_installs=self.editable_installs,
                imports=self._imports(),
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

    def _imports(self) -> list[Import]:
        own = {name: it for name, it in loaded_modules().items() if name.split(".")[0] == "certify"}
        controller = trace_imports(own, Checkout.around(Path.cwd()), always=["certify"], named=())
        sides = {"controller": list(controller.values())} | self.imports
        return merge_imports((side, it) for side, imports in sides.items() for it in imports)
