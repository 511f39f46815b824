"""The page of `certify kernels`."""

from certify.commands.kernels import KernelGate, OperatorVerdict
from certify.views import words
from certify.views.page import Page, Row, section

COLUMNS = "operator", "shape", "rows", "largest call", "error", "PyTorch's", "time / PyTorch's", ""


def kernels_page(gate: KernelGate) -> Page:
    summary: list[Row] = [
        ("model", gate.model),
        ("precision", gate.dtype),
        ("device", f"{gate.device} ({gate.device_name})"),
    ]
    tables: dict[str, list[Row]] = {}
    for each in gate.operators:
        sides, name = " and ".join(each.sides), f"{each.operator} {each.shape}"
        summary += [("problem", f"{name} in {sides}: {problem}") for problem in each.problems]
        tables.setdefault(sides.capitalize(), []).append(_row(each))
    unlike = [it for it in gate.operators if it.built_in_bits is False and not it.problems]
    if names := dict.fromkeys(each.operator for each in unlike):
        advice = "sound, but not the built-in's bits, so both sides must use the same replacement"
        summary.append(("note", f"{words.listing(names)}: {advice}"))
    summary += [("not covered", what) for what in gate.not_covered]
    sections = [section(title, rows, COLUMNS) for title, rows in tables.items()]
    headline, tone = ("PASSED", "good") if gate.passed else ("FAILED", "bad")
    return Page(headline, tone, [section("Summary", summary), *sections], gate.model)  # type: ignore[arg-type]


def _row(each: OperatorVerdict) -> Row:
    verdict = "FAILED" if each.problems else "ok"
    if not each.checks:
        return each.operator, each.shape, "", "", "", "", "", verdict
    first, *others = each.rows.split(", ")
    rows = f"{first}, some to {others[-1].rpartition('-')[2]}" if others else first
    ratios = (f"{it.seconds / it.pytorch_seconds:.2f} at {it.rows:,}" for it in each.times)
    largest = f"{each.largest_call:,}"
    errors = (words.number(error, digits=2) for error in (each.error, each.pytorch_error))
    return each.operator, each.shape, rows, largest, *errors, words.listing(ratios), verdict
