"""The page of one report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from certify.report.schema import Report, ScenarioResult
from certify.views import words
from certify.views.bench import bench_sections, tax_rows
from certify.views.divergence import divergence_rows
from certify.views.findings import count_rows, lead_rows
from certify.views.page import Case, Page, Row, section
from certify.views.precision import precision_flags, precision_rows
from certify.views.scope import scope_rows, setting, setup_rows

MAX_NAMED = 8  # Bad tokens of a scenario, or tensors of a refit.
IN_COMMIT = {
    "same": "as in the commit",
    "differs": "not as in the commit",
    "absent": "no part of the commit",
}
UNCHECKED = "The signature has not been checked: `certify verify` does that."


def verdict_page(report: Report, folder: Path) -> Page:
    """The summary alone."""
    summary = section("Summary", [*_findings(report), *ran_rows(report), ("folder", str(folder))])
    tone, commit = words.TONES[report.verdict], words.short_commit(report.provenance.source)
    return Page(report.verdict, tone, [summary], subject(report), commit=commit)


def run_page(report: Report, folder: Path) -> Page:
    page = verdict_page(report, folder)
    first = page.sections  # A pass says in its summary what it left out.
    if report.verdict == "FAILED" or report.divergence:
        divergence = section("Divergence", divergence_rows(report.divergence, folder))
        first = [
            section("Summary", _findings(report)),
            replace(divergence, leads=True),
            section("What ran", [*ran_rows(report), ("folder", str(folder))]),
        ]
    sections = [
        *first,
        section("Coverage", _scenarios(report)),
        section("Checks", _checks(report)),
        section("Refits", _refits(report)),
        *bench_sections(report.bench),
        section("Precision", precision_rows(report.precision), detail=True),
        section("First bad tokens", _first_bad_tokens(report), detail=True),
        section("Metrics", _metrics(report), detail=True),
        section("What the engines did", _observed(report), detail=True),
        section("Sides", _sides(report), detail=True),
        section("Provenance", _provenance(report), detail=True),
    ]
    return replace(page, sections=sections, cases=list(_cases(report)), note=UNCHECKED)


def subject(report: Report) -> str:
    return setting(report.config, "model", "name") or "recorded logprobs"


def _findings(report: Report) -> Iterator[Row]:
    yield from lead_rows(report)
    yield from count_rows(report)
    if report.tokens.compared:
        ulps, gap = words.number(report.metrics.max_ulp), words.number(report.metrics.max_abs_diff)
        yield "largest gap", f"{ulps} ULP, {gap} abs"
        yield "gen_kl_error", words.number(report.metrics.gen_kl_error)
    yield from tax_rows(report.bench)
    yield from precision_flags(report.precision)


def ran_rows(report: Report) -> Iterator[Row]:
    yield from setup_rows(report.config, report.scope)
    device = report.scope.device or "unknown"
    names = sorted({side.device_name for side in report.sides.values()} - {device, ""})
    yield "device", f"{device} ({', '.join(names)})" if names else device
    if steps := max((refit.step for refit in report.refits), default=0):
        trained = all(refit.trained for refit in report.refits)
        yield "updates", f"{steps:,}, each with a refit" if trained else "a refit with no optimizer"
    yield from scope_rows(report.scope)


def _scenarios(report: Report) -> Iterator[Row]:
    for scenario in report.scenarios:
        yield _name(scenario), words.counts(scenario.tokens)
        yield from ((_name(scenario), f"did not happen: {unmet}") for unmet in scenario.unmet)


def _checks(report: Report) -> Iterator[Row]:
    if control := report.control:
        seen = f"{control.mismatched:,} logprobs and {control.rows_mismatched:,} logits rows"
        yield "control", f"the planted difference changed {seen} of {control.compared:,}"
    for check in report.accuracy:
        error, stock, limit = map(words.number, (check.error, check.stock_error, check.limit))
        over = f"{check.tokens:,} {check.logprobs} logprobs"
        yield "accuracy", f"mean error {error} over {over} (stock {stock}, limit {limit})"
    for each in report.operator_accuracy:
        error, stock, limit = map(words.number, (each.error, each.stock_error, each.limit))
        place = "" if each.layer is None else f" in layer {each.layer}"
        yield each.operator, f"error {error} at worst{place} (stock {stock}, limit {limit})"
    if routing := report.routing:
        flips = f"{routing.flipped:,} of {routing.compared:,} choices of experts differ"
        yield "routing", flips + ", with generation's choices replayed" * routing.replayed


def _refits(report: Report) -> Iterator[Row]:
    for refit in report.refits:
        state = "the sides share one model" if refit.shared else "the sides hold the same weights"
        if refit.differing:
            state = f"{len(refit.differing):,} differ: {words.listing(refit.differing[:MAX_NAMED])}"
        yield f"step {refit.step}", f"{refit.moved:,} of {refit.tensors:,} tensors moved; {state}"


def _first_bad_tokens(report: Report) -> Iterator[Row]:
    for scenario in report.scenarios:
        for bad in scenario.first_bad_tokens[:MAX_NAMED]:
            where = f"sequence {bad.sequence}, position {bad.position}, token {bad.token_id}"
            generation = words.number(bad.generation_logprob, words.FLOAT32_DIGITS)
            training = words.number(bad.training_logprob, words.FLOAT32_DIGITS)
            yield _name(scenario), f"{where}: generation {generation}, training {training}"
        if (more := len(scenario.first_bad_tokens) - MAX_NAMED) > 0:
            yield _name(scenario), f"and at least {more:,} more sequences"


def _metrics(report: Report) -> Iterator[Row]:
    if report.tokens.compared:
        yield from ((name, words.number(value, digits=6)) for name, value in report.metrics)
    for gap, metrics in report.gaps.items():
        bounded = ((name, value) for name, value in metrics if name in report.tolerance)
        yield from ((f"{gap} {name}", words.number(value, digits=6)) for name, value in bounded)


def _observed(report: Report) -> Iterator[Row]:
    for scenario in report.scenarios:
        for name, seen in scenario.observed.items():
            if isinstance(seen, dict):
                seen = words.pairs({key: value for key, value in seen.items() if value})
            yield _name(scenario), f"{name}: {words.value(seen)}"


def _sides(report: Report) -> Iterator[Row]:
    for role, side in report.sides.items():
        if side.ranks:
            devices = words.listing(f"{n} on {name}" for name, n in Counter(side.ranks).items())
            over = f", over {side.collectives}" if side.collectives else ""
            yield f"{role} ranks", devices + over
        calls = (f"{name} {count:,}" for name, count in side.kernel_calls.items())
        yield f"{role} kernel calls", words.listing(calls)
        if side.uncovered_reductions:
            yield f"{role} not invariant", words.listing(side.uncovered_reductions)
        if side.settings:
            yield f"{role} settings", words.pairs(side.settings, "=")
        yield f"{role} versions", words.pairs(side.versions)


def _provenance(report: Report) -> Iterator[Row]:
    provenance = report.provenance
    yield "created", report.created
    yield "source", words.commit(provenance.source)
    for name, source in provenance.editable_installs.items():
        yield "editable", f"{name} at {words.commit(source)}"
    for it in provenance.imports or ():
        yield "imported", f"{it.name} from {it.path} ({IN_COMMIT[it.in_commit]})"
    if provenance.versions:
        yield "versions", words.pairs(provenance.versions)
    digests = {"bits": report.bits_digest, "weights": report.scope.weights_digest}
    yield from ((name, value) for name, value in (digests | provenance.digests).items() if value)
    if provenance.environment:
        yield "environment", words.pairs(provenance.environment, "=")
    if report.timings:
        yield "timings", words.listing(f"{name} {s:.1f} s" for name, s in report.timings.items())


def _cases(report: Report) -> Iterator[Case]:
    """The verdict has a case of its own: a run can fail with every scenario equal."""
    found = map(": ".join, [*lead_rows(report), *count_rows(report)])
    verdict = "; ".join([report.verdict, *found])
    if report.verdict == "INCONCLUSIVE":
        yield Case("verdict", "error", verdict)
    else:
        yield Case("verdict", "failure" if report.verdict == "FAILED" else "passed", verdict)
    for scenario in report.scenarios:
        tokens = scenario.tokens
        message = "; ".join([words.counts(tokens), *(f"not seen: {it}" for it in scenario.unmet)])
        if tokens.non_finite or (tokens.differ and report.verdict != "WITHIN_TOLERANCE"):
            yield Case(_name(scenario), "failure", message)
        else:
            happened = tokens.compared and not scenario.unmet
            yield Case(_name(scenario), "passed" if happened else "error", message)
    yield from (Case(name, "skipped", why) for name, why in report.scope.not_covered.items())


def _name(scenario: ScenarioResult) -> str:
    return words.scenario_name(scenario.name, scenario.step)
