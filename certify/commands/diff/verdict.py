"""From batches to a verdict and, if it is asked for, a signed folder."""

import platform
from collections.abc import Iterable, Iterator
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from certify.commands.diff.result import Diff, Step
from certify.commands.diff.tally import Tally
from certify.comparison.build import build_report
from certify.comparison.verdict import judge
from certify.core.errors import UsageError
from certify.core.wording import some
from certify.dumps.batch import Batch, Unread
from certify.dumps.remarks import SCOPE, Remark
from certify.report import LOGS_FOLDER
from certify.report.evidence import PER_SEQUENCE, PER_TOKEN, Evidence
from certify.report.folder import staging_folder
from certify.report.provenance import repository_state
from certify.report.read import MAX_SCENARIOS
from certify.report.schema import Provenance, Report, ScenarioResult, Scope
from certify.signing.keys import signing_key
from certify.signing.saving import Unsaved, save

# A signed folder holds every token, and both writing and verifying it load them all.
MAX_SIGNED_TOKENS = 2**25
MAX_NAMED = 20
NOT_COVERED = {
    "control": "nothing can be planted in recorded logprobs",
    "accuracy": "recorded logprobs can be equal and still wrong",
}


def diff_batches(
    batches: Iterable[Batch | Unread],
    out: Path | None,
    key_file: Path | None,
    columns: dict[str, str] | None = None,
) -> Diff:
    tally = Tally()
    if out is None:
        if key_file is not None:
            raise UsageError("A key signs a report, but no folder is named for one. Add --out DIR.")
        for _ in _count(batches, tally):
            pass
        return _conclude(tally)
    key = signing_key(key_file)
    with staging_folder(out) as staging:
        (staging / LOGS_FOLDER).rmdir()
        evidence = _join(_count(batches, tally))
        diff = _conclude(tally)
        if len(diff.steps) > MAX_SCENARIOS:
            raise UsageError(f"A report holds at most {MAX_SCENARIOS:,} steps. Sign fewer at once.")
        report = build_report(
            evidence,
            [_scenario(step) for step in diff.steps],
            kind="dump",
            scope=diff.scope,
            config={"sources": list(tally.total.sources)}
            | ({"columns": columns} if columns else {}),
            provenance=_provenance(),
        )
        signed = {name: getattr(report, name) for name in ("verdict", "tokens", "metrics")}
        try:
            signed["folder"] = str(save(report, evidence, key, staging, out))
        except Unsaved as error:
            signed |= {"folder": error.folder and str(error.folder), "error": str(error)}
        return diff.model_copy(update=signed)


def _count(batches: Iterable[Batch | Unread], tally: Tally) -> Iterator[Evidence]:
    for batch in batches:
        if isinstance(batch, Unread):
            tally.unread.append(batch.source)
        else:
            yield tally.add(batch)


def _conclude(tally: Tally) -> Diff:
    total, steps = tally.total, tally.steps()
    remarks = {
        remark.name.lower(): remark.value.format(total.remarks[remark])
        for remark in Remark
        if remark in SCOPE and total.remarks[remark]
    }
    if gaps := _gaps([step.step for step in steps]):
        remarks["missing_steps"] = f"no dump was read for {some(gaps, MAX_NAMED)}"
    if tally.unread:
        remarks["unread"] = (
            f"these may hold logprobs, and were not read: {some(tally.unread, MAX_NAMED)}"
        )
    shared: dict[str, Any] = {
        "scope": Scope(device=None, not_covered=NOT_COVERED | remarks),
        "tokens": total.tokens,
        "metrics": total.sums.metrics(),
    }
    scenarios = [
        ScenarioResult(tokens=step.tokens, first_bad_tokens=[], **_scenario(step)) for step in steps
    ]
    # The rest of a report needs all the evidence at once, and has no say in the verdict.
    verdict, reasons = judge(
        Report.model_construct(kind="dump", config={}, scenarios=scenarios, **shared)
    )
    bad = (step.step for step in steps if step.tokens.differ or step.tokens.non_finite)
    return Diff(
        verdict=verdict,
        reasons=reasons,
        first_bad_step=next(bad, None),
        steps=steps,
        worst_sequences=tally.worst,
        by_position=tally.by_position(),
        unread=tally.unread,
        **shared,
    )


def _gaps(steps: list[int]) -> list[str]:
    spans = [(low + 1, high - 1) for low, high in pairwise(steps) if high > low + 1]
    return [f"step {low}" if low == high else f"steps {low} to {high}" for low, high in spans]


def _scenario(step: Step) -> dict[str, Any]:
    return {
        "name": f"step {step.step}",
        "step": step.step,
        "observed": {"sources": step.sources},
        "unmet": step.doubts,
    }


def _join(batches: Iterable[Evidence]) -> Evidence:
    """One piece of evidence, in which each step is a scenario."""
    parts: dict[str, list[Any]] = {name: [] for name in ("offsets", *PER_TOKEN, *PER_SEQUENCE)}
    tokens = sequences = 0
    for evidence in batches:
        # Batches are compared apart, so they must share no request.
        request = sequences + np.unique(evidence.request, return_inverse=True)[1]
        moved = {"offsets": tokens + evidence.offsets[1:], "request": request}
        for name, values in (vars(evidence) | moved).items():
            parts[name].append(values)
        tokens, sequences = tokens + len(evidence.mask), sequences + len(request)
        if tokens > MAX_SIGNED_TOKENS:
            raise UsageError(
                f"A signed report holds at most {MAX_SIGNED_TOKENS:,} tokens. "
                "Sign fewer files at once, or leave out --out."
            )
    parts["offsets"].insert(0, np.zeros(1, np.int64))
    arrays = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    arrays["scenario"] = np.unique(arrays["step"], return_inverse=True)[1]
    return Evidence(**arrays)


def _provenance() -> Provenance:
    return Provenance(
        source=repository_state(Path.cwd()),
        versions={
            "logprob-certify": metadata.version("logprob-certify"),
            "python": platform.python_version(),
        },
    )
