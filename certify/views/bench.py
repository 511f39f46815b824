"""The page of `bench`, and its part in a run's page."""

from collections.abc import Iterator, Sequence

from certify.core.schema import ModelChoice
from certify.report.bench import Bench, Spread
from certify.views import words
from certify.views.page import Page, Row, Section, Tone, section

COLUMNS = "work, batch x length", "stack", "tokens/s", "range", "tax", "range", "CUDA graphs"


def bench_page(bench: Bench, model: ModelChoice) -> Page:
    layers = f", the first {model.layers} layers" * bool(model.layers)
    summary = [("model", f"{model.name}{layers}, {model.weights} weights"), *_conditions(bench)]
    sections = [section("Summary", summary), section("Throughput", _speeds(bench), COLUMNS)]
    tone: Tone = "warning" if bench.not_measured else "good"
    return Page("MEASURED", tone, sections, model.name, records=_records(bench))


def bench_sections(bench: Bench | None) -> list[Section]:
    if bench is None:
        return []
    return [
        section("Throughput", _speeds(bench), COLUMNS),
        section("How it was timed", _conditions(bench)),
    ]


def tax_rows(bench: Bench | None) -> Iterator[Row]:
    if bench is not None:
        taxes = [f"{words.tax(it.against_stock)} ({it.name})" for it in bench.measurements]
        yield "tax against stock", words.listing(taxes)


def _conditions(bench: Bench) -> Iterator[Row]:
    yield from {side.role: side.engine for side in bench.sides}.items()
    yield "device", words.listing(dict.fromkeys(side.device_name for side in bench.sides))
    rounds = max(
        (len(speed.rounds) for it in bench.measurements for speed in it.tokens_per_second.values()),
        default=0,
    )
    order = "interleaved" if bench.interleaved else "not interleaved: the stacks took turns"
    yield "rounds", f"{rounds:,} after a warm-up, {order}"
    yield "tax", "the time of the config's own stack, over that of the row's. Figures are medians"
    for side in bench.sides:
        yield from (("substituted", f"{side.stack} {side.role}: {it}") for it in side.substitutions)
    yield from (("not measured", f"{name}: {why}") for name, why in bench.not_measured.items())


def _speeds(bench: Bench) -> Iterator[Row]:
    for it in bench.measurements:
        for stack, speed in it.tokens_per_second.items():
            tax = _spread(it.tax[stack], ".3f") if stack in it.tax else ("", "")
            graphs = "yes" if stack in it.graphs else "no"
            digits = ",.0f" if speed.median >= 100 else ".1f"
            yield it.name, stack, *_spread(speed, digits), *tax, graphs


def _spread(spread: Spread, digits: str) -> Row:
    return f"{spread.median:{digits}}", f"{spread.low:{digits}} to {spread.high:{digits}}"


def _records(bench: Bench) -> Iterator[Sequence[object]]:
    yield "work", "batch_size", "length", "stack", "round", "tokens_per_second", "tax"
    for it in bench.measurements:
        for stack, speed in it.tokens_per_second.items():
            for index, value in enumerate(speed.rounds):
                tax = it.tax[stack].rounds[index] if stack in it.tax else None
                yield it.work, it.batch_size, it.length, stack, index + 1, value, tax
