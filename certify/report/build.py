"""Put a report together. Everything that follows from the evidence is derived here."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from certify.comparison.bits import Comparison
from certify.comparison.metrics import measure
from certify.comparison.verdict import judge
from certify.report.evidence import Evidence
from certify.report.schema import Report, ScenarioResult


def build_report(
    evidence: Evidence, scenarios: Sequence[Mapping[str, Any]], **fields: Any
) -> Report:
    """`scenarios` and `fields` hold the parts of the report that the evidence cannot give."""
    comparison = Comparison(evidence)
    results = [
        ScenarioResult(
            tokens=comparison.tokens(index),
            first_bad_tokens=comparison.first_bad_tokens(index),
            **scenario,
        )
        for index, scenario in enumerate(scenarios)
    ]
    unjudged = Report(
        schema_version=1,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        verdict="INCONCLUSIVE",
        reasons=[],
        tokens=comparison.tokens(),
        metrics=measure(evidence),
        bits_digest=evidence.bits_digest(),
        scenarios=results,
        **fields,
    )
    verdict, reasons = judge(unjudged)
    return unjudged.model_copy(update={"verdict": verdict, "reasons": reasons})
