"""How values are spelled, on every page."""

import json
from collections.abc import Collection, Iterable, Mapping

from certify.report.divergence import Divergence
from certify.report.schema import Source, Tokens, Verdict
from certify.views.page import Tone

TONES: dict[Verdict, Tone] = {
    "CERTIFIED": "good",
    "WITHIN_TOLERANCE": "warning",
    "FAILED": "bad",
    "INCONCLUSIVE": "unknown",
}
SHORT = 12  # Characters of a hash.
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


def counts(tokens: Tokens, leave_out: Collection[str] = ()) -> str:
    if tokens.mismatched:  # Processed logprobs and logits rows then differ as a matter of course.
        leave_out = (*leave_out, "processed_mismatched", "rows_mismatched")
    shown = (it for it in tokens if it[0] not in leave_out)
    always = ("compared", "mismatched")
    return listing(f"{n:,} {name.replace('_', ' ')}" for name, n in shown if n or name in always)


def operator_place(divergence: Divergence) -> str:
    layer = "" if divergence.layer is None else f" in layer {divergence.layer}"
    return divergence.operator + layer + (f" ({divergence.tensor})" if divergence.tensor else "")


def inconsistent(divergence: Divergence) -> str:
    sides = [f"{role} disagrees with itself" for role in divergence.inconsistent or ()]
    return "; ".join(sides) or "each is consistent alone"


def commit(source: Source | None, length: int | None = None) -> str:
    if source is None:
        return "an unknown commit"
    return f"{source.commit[:length]} ({'dirty' if source.dirty else 'clean'})"


def short_commit(source: Source | None) -> str:
    return source.commit[:SHORT] + "-dirty" * source.dirty if source else ""


def scenario_name(name: str, step: int) -> str:
    return f"{name}, step {step}" if step else name
