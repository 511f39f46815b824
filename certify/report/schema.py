"""The shape of report.json.

Released reports must open for ever: a new field needs a default, and any other change needs a
new `schema_version` with a migration. They must keep their verdicts too: a stricter rule in
`judge` applies from a new `rules_version` on.
"""

import math
from typing import Final, Literal

from pydantic import JsonValue

from certify.core.maps import find
from certify.report.bench import Bench
from certify.report.divergence import Divergence
from certify.report.precision import PrecisionAudit
from certify.report.record import Record

Verdict = Literal["CERTIFIED", "WITHIN_TOLERANCE", "FAILED", "INCONCLUSIVE"]

RULES_VERSION: Final = 2  # From 2 on, a tolerance bounds `gaps` too.

EXIT_CODES: dict[Verdict, int] = {
    "CERTIFIED": 0,
    "WITHIN_TOLERANCE": 0,
    "FAILED": 1,
    "INCONCLUSIVE": 3,
}


class Tokens(Record):
    """Counts of compared tokens."""

    compared: int
    mismatched: int  # The two sides' raw logprobs differ in their bits.
    processed_mismatched: int
    rows_mismatched: int  # The digests of the logits rows differ.
    non_finite: int
    # A side differs from its own first result for the same request and step.
    generation_drift: int
    training_drift: int

    @property
    def differ(self) -> bool:
        across = self.mismatched or self.processed_mismatched or self.rows_mismatched
        return bool(across or self.generation_drift or self.training_drift)


class Metrics(Record):
    """Of two sets of logprobs. A metric that is not finite, or has no tokens, is None."""

    gen_kl_error: float | None
    policy_kl_error: float | None
    token_mult_prob_error: float | None
    sampling_importance_ratio: float | None
    js_divergence_error: float | None
    mean_abs_diff: float | None
    max_abs_diff: float | None
    max_ulp: int | None


class BadToken(Record):
    """The first token of a sequence at which anything differs or is not finite."""

    sequence: int
    position: int
    token_id: int
    generation_logprob: float | None
    training_logprob: float | None


class ScenarioResult(Record):
    name: str
    step: int = 0  # The number of updates before it.
    tokens: Tokens
    first_bad_tokens: list[BadToken]
    observed: dict[str, JsonValue] = {}  # What each side's engine did.
    unmet: list[str] = []  # What should have happened, and did not.


class Control(Record):
    """How much of a planted difference the ordinary comparison saw."""

    compared: int
    mismatched: int
    rows_mismatched: int


class Accuracy(Record):
    """Mean absolute error against stock Transformers in float32."""

    logprobs: Literal["raw", "processed"]
    tokens: int
    error: float | None
    stock_error: float | None  # Of stock Transformers at the run's own precision.
    limit: float | None


class OperatorAccuracy(Record):
    """An operator's error against float32 from the same inputs, where it is nearest its limit."""

    operator: str
    layer: int | None  # None outside the decoder's layers.
    error: float | None
    stock_error: float
    limit: float

    @property
    def excess(self) -> float:
        return math.inf if self.error is None else self.error / self.limit


class RoutingFlips(Record):
    """Choices of experts, one for each token and layer that both sides reported."""

    compared: int
    flipped: int
    replayed: bool  # Scoring was given generation's choices.


class Refit(Record):
    """Both sides' tensors after `step` updates."""

    step: int
    tensors: int
    moved: int  # Changed by this step's update.
    differing: list[str]  # Not the same on every rank of both sides.
    shared: bool  # Both sides use one model, so nothing was sent.
    trained: bool = True  # Otherwise no optimizer ran, and each side was given changed weights.


class Scope(Record):
    device: str | None  # "cpu" or "cuda". None where that is not known.
    substitutions: list[str] = []
    not_covered: dict[str, str] = {}  # A scenario or check, and why it did not run.
    unlike_a_job: list[str] = []  # Where the harness ran an engine otherwise than a job does.
    weights_digest: str | None = None
    suite_version: int = 1
    weights_version: int | None = 1  # Of synthetic weights, and of no meaning for others.


class SideRecord(Record):
    device: str
    device_name: str
    versions: dict[str, str]
    kernel_sources: dict[str, str]
    kernel_calls: dict[str, int]
    uncovered_reductions: list[str]
    ranks: list[str] = []  # Each rank's device.
    collectives: str | None = None
    settings: dict[str, JsonValue] = {}


class Source(Record):
    commit: str
    dirty: bool


class Import(Record):
    """One copy of a package that ran."""

    name: str
    path: str  # From the repository's top if it lies there, and with ~ for the user's folder.
    imported_by: list[str] = []  # The sides, and "controller".
    compared_with: str | None  # The commit around the importing process's working directory.
    in_commit: Literal["same", "differs", "absent"]
    differing: list[str] = []  # Modules and native sources.
    not_compared: list[str] = []  # Compiled, generated or unreadable.


class Provenance(Record):
    source: Source | None  # The working directory's repository.
    editable_installs: dict[str, Source | None] = {}
    imports: list[Import] | None = None  # None where they were not recorded.
    versions: dict[str, str] = {}
    digests: dict[str, str] = {}
    environment: dict[str, str] = {}


class Report(Record):
    schema_version: Literal[1]
    rules_version: Literal[1, 2] = 1  # Of the rules that gave the verdict.
    kind: Literal["run", "server", "dump"]
    created: str
    verdict: Verdict
    reasons: list[str]  # Why the verdict is not CERTIFIED.
    error: str | None = None  # What cut the run short.
    scope: Scope
    tokens: Tokens
    metrics: Metrics  # Between the sides' raw logprobs.
    gaps: dict[str, Metrics] = {}  # With a tolerance, the other differences that it bounds.
    bits_digest: str
    scenarios: list[ScenarioResult]  # The evidence's `scenario` indexes this list.
    control: Control | None = None
    accuracy: list[Accuracy] = []
    operator_accuracy: list[OperatorAccuracy] = []
    kernel_faults: list[str] = []  # How a replaced kernel's bits follow the schedule.
    routing: RoutingFlips | None = None
    refits: list[Refit] = []
    precision: PrecisionAudit | None = None
    divergence: Divergence | None = None
    bench: Bench | None = None
    sides: dict[str, SideRecord] = {}
    config: dict[str, JsonValue]  # Plain data, so that a report outlives the config's schema.
    config_digest: str | None = None
    provenance: Provenance
    timings: dict[str, float] = {}

    @property
    def tolerance(self) -> dict[str, JsonValue]:
        bounds = self.config.get("tolerance")
        return bounds if isinstance(bounds, dict) else {}

    def setting(self, key: str) -> JsonValue:
        """A value of the config by its dotted key. None if it is absent, as in a dump."""
        return find(self.config, tuple(key.split(".")))
