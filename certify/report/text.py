"""A report as text: panels on a terminal, plain lines in a log."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from certify.config.schema import ROLES
from certify.report.printable import printable
from certify.report.schema import Report, Source, Tokens

Row = tuple[str, str]

COLOURS = {
    "CERTIFIED": "green",
    "WITHIN_TOLERANCE": "yellow",
    "FAILED": "red",
    "INCONCLUSIVE": "magenta",
}
MAX_BAD_TOKENS = 8  # For each scenario. report.json has them all.


def print_verdict(report: Report, folder: Path, console: Console) -> None:
    rows = [*_summary(report), ("folder", str(folder))]
    _print_section(console, report.verdict, rows, COLOURS[report.verdict])


def print_report(report: Report, folder: Path, console: Console) -> None:
    print_verdict(report, folder, console)
    sections = {
        "Scenarios": _scenarios,
        "First bad tokens": _first_bad_tokens,
        "Checks": _checks,
        "Kernel calls": _kernel_calls,
        "Provenance": _provenance,
    }
    for title, section in sections.items():
        if rows := list(section(report)):
            _print_section(console, title, rows)


def _print_section(console: Console, title: str, rows: list[Row], colour: str = "none") -> None:
    """The only place that prints. `Text` is never read as markup."""
    rows = [(printable(label), printable(value)) for label, value in rows]
    if not console.is_terminal:
        for line in title, *(f"  {label}: {value}" for label, value in rows):
            console.print(Text(line), soft_wrap=True)
        return
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", overflow="fold")
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(Text(label), Text(value))
    heading = Text(title, style="bold")
    console.print(Panel(grid, title=heading, title_align="left", border_style=colour, expand=False))


def _summary(report: Report) -> Iterator[Row]:
    if model := _setting(report, "model", "name"):
        yield "model", model
    for role in ROLES:
        if engine := _setting(report, role, "engine"):
            yield role, f"{engine}, {_setting(report, role, 'stack')} stack"
    device = report.scope.device or "unknown"
    names = sorted({side.device_name for side in report.sides.values()} - {device, ""})
    yield "device", f"{device} ({', '.join(names)})" if names else device
    yield "tokens", _counts(report.tokens)
    metrics = report.metrics
    if report.tokens.compared:
        yield "largest gap", f"{_number(metrics.max_ulp)} ULP, {_number(metrics.max_abs_diff)} abs"
        yield "gen_kl_error", _number(metrics.gen_kl_error)
    if divergence := report.divergence:
        layer = "" if divergence.layer is None else f" in layer {divergence.layer}"
        yield "diverges at", divergence.operator + layer
    yield from (("reason", reason) for reason in report.reasons)
    yield from (("substituted", substitution) for substitution in report.scope.substitutions)
    yield from (("not covered", f"{name}: {why}") for name, why in report.scope.not_covered.items())


def _scenarios(report: Report) -> Iterator[Row]:
    for scenario in report.scenarios:
        yield scenario.name, _counts(scenario.tokens)
        yield from ((scenario.name, f"did not happen: {unmet}") for unmet in scenario.unmet)


def _first_bad_tokens(report: Report) -> Iterator[Row]:
    for scenario in report.scenarios:
        for bad in scenario.first_bad_tokens[:MAX_BAD_TOKENS]:
            where = f"sequence {bad.sequence}, position {bad.position}, token {bad.token_id}"
            # Nine digits tell any two float32 values apart.
            generation = _number(bad.generation_logprob, digits=9)
            training = _number(bad.training_logprob, digits=9)
            yield scenario.name, f"{where}: generation {generation}, training {training}"
        if (more := len(scenario.first_bad_tokens) - MAX_BAD_TOKENS) > 0:
            yield scenario.name, f"and {more:,} more sequences"


def _checks(report: Report) -> Iterator[Row]:
    if control := report.control:
        seen = f"{control.mismatched:,} logprobs and {control.rows_mismatched:,} logits rows"
        yield "control", f"the planted difference changed {seen} of {control.compared:,}"
    for check in report.accuracy:
        error = f"mean error {_number(check.error)} over {check.tokens:,} {check.logprobs} logprobs"
        yield (
            "accuracy",
            f"{error} (stock {_number(check.stock_error)}, limit {_number(check.limit)})",
        )


def _kernel_calls(report: Report) -> Iterator[Row]:
    for role, side in report.sides.items():
        yield role, _listing(f"{name} {count:,}" for name, count in side.kernel_calls.items())
        if side.uncovered_reductions:
            yield role, f"not invariant: {_listing(side.uncovered_reductions)}"


def _provenance(report: Report) -> Iterator[Row]:
    provenance = report.provenance
    yield "created", report.created
    yield "source", _source(provenance.source)
    for name, source in provenance.editable_installs.items():
        yield "editable", f"{name} at {_source(source)}"
    versions = {"versions": provenance.versions} | {r: s.versions for r, s in report.sides.items()}
    yield from ((label, _pairs(values, " ")) for label, values in versions.items() if values)
    digests = {"bits": report.bits_digest, "weights": report.scope.weights_digest}
    yield from ((name, value) for name, value in (digests | provenance.digests).items() if value)
    if provenance.environment:
        yield "environment", _pairs(provenance.environment, "=")
    if report.timings:
        yield "timings", _listing(f"{name} {value:.1f} s" for name, value in report.timings.items())


def _setting(report: Report, section: str, key: str) -> str:
    """A report of recorded logprobs has no model or engine in its config."""
    values = report.config.get(section)
    return str(values.get(key, "")) if isinstance(values, dict) else ""


def _counts(tokens: Tokens) -> str:
    shown = ("compared", "mismatched")
    return _listing(f"{n:,} {name.replace('_', ' ')}" for name, n in tokens if n or name in shown)


def _source(source: Source | None) -> str:
    if source is None:
        return "an unknown commit"
    return f"{source.commit} ({'dirty' if source.dirty else 'clean'})"


def _number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "not finite"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def _pairs(values: Mapping[str, str], separator: str) -> str:
    return _listing(name + separator + value for name, value in values.items())


def _listing(items: Iterable[str]) -> str:
    return ", ".join(items) or "none"
