"""Put a report together. Everything that follows from the evidence is derived here."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from certify.comparison.bits import MAX_LISTED, Comparison
from certify.comparison.metrics import measure, measure_gaps
from certify.comparison.verdict import judge
from certify.core.jsontext import json_digest
from certify.report.evidence import Evidence
from certify.report.schema import RULES_VERSION, Report, ScenarioResult


def build_report(
    evidence: Evidence, scenarios: Sequence[Mapping[str, Any]], **fields: Any
) -> Report:
    """`scenarios` and `fields` hold the parts of the report that the evidence cannot give."""
    comparison = Comparison(evidence)
    results = [
        ScenarioResult(
            tokens=comparison.tokens(index),
            first_bad_tokens=comparison.first_bad_tokens(index, MAX_LISTED // len(scenarios)),
            **scenario,
        )
        for index, scenario in enumerate(scenarios)
    ]
    unjudged = Report(
        schema_version=1,
        rules_version=RULES_VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        verdict="INCONCLUSIVE",
        reasons=[],
        tokens=comparison.tokens(),
        metrics=measure(evidence),
        bits_digest=evidence.bits_digest(),
        scenarios=results,
        **fields,
    )
    gaps = measure_gaps(evidence) if unjudged.tolerance else {}
    unjudged = unjudged.model_copy(update={"gaps": gaps, "config_digest": config_digest(unjudged)})
    verdict, reasons = judge(unjudged)
    return unjudged.model_copy(update={"verdict": verdict, "reasons": reasons})


def config_digest(report: Report) -> str:
    """Of the config as report.json spells it, so that `sign` notices an edit."""
    return json_digest(json.loads(report.model_dump_json(include={"config"}))["config"])
