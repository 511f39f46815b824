"""How values are spelled, on every page."""

import json
from collections.abc import Iterable, Mapping

from certify.report.schema import Source, Tokens, Verdict
from certify.views.page import Tone

TONES: dict[Verdict, Tone] = {
    "CERTIFIED": "good",
    "WITHIN_TOLERANCE": "warning",
    "FAILED": "bad",
    "INCONCLUSIVE": "unknown",
}
FLOAT32_DIGITS = 9  # These tell any two float32 values apart.


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "not finite"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def tax(ratio: float | None) -> str:
    return "not measured" if ratio is None else f"{ratio:.3f}"


def value(item: object) -> str:
    return item if isinstance(item, str) else json.dumps(item)


def listing(items: Iterable[str]) -> str:
    return ", ".join(items) or "none"


def pairs(values: Mapping[str, object], separator: str = " ") -> str:
    return listing(name + separator + value(item) for name, item in values.items())


def counts(tokens: Tokens) -> str:
    shown = ("compared", "mismatched")
    return listing(f"{n:,} {name.replace('_', ' ')}" for name, n in tokens if n or name in shown)


def commit(source: Source | None, length: int | None = None) -> str:
    if source is None:
        return "an unknown commit"
    return f"{source.commit[:length]} ({'dirty' if source.dirty else 'clean'})"


def scenario_name(name: str, step: int) -> str:
    return f"{name}, step {step}" if step else name
