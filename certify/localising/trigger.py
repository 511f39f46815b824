"""Put into words what a probe of the operator found its bits to depend on."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

CAUSES = {
    "repeat": "between identical calls: it is not repeatable",
    "strides": "with the strides or alignment of its input",
    "neighbours": "with the values of the other rows",
    "place": "with a row's place in the batch",
    "sequences": "beside other sequences",
    "decode": "between decode and prefill",
    "chunks": "with where a prefill is cut",
    "pages": "between paged and packed keys",
}
SPANS = {  # With no end, and with one.
    "position": ("at position {:,} or later", "at positions {:,} to {:,}"),
    "keys": ("at {:,} keys or more", "at {:,} to {:,} keys"),
    "sequences": ("at {:,} sequences or more", "at {:,} to {:,} sequences"),
}


def varies(findings: dict[str, Any]) -> bool:
    """Whether a probe got two results for one row."""
    return bool(findings.get("causes")) or len(set(findings.get("counts", {}).values())) > 1


def accounts_for(findings: dict[str, Any], other: dict[str, Any] | None) -> bool:
    """Whether what the probe found is what parts the two passes. `other` is the other side's.

    A kernel may well change its bits at some row count that neither pass had.
    """
    if findings.get("causes") or "counts" not in findings:
        return True
    reached = set(findings["counts"].values()) - {findings["observed"]}
    wanted = {findings["other"], findings.get("built_in"), *(other or {}).get("real", ())}
    return bool(reached & wanted) or (other is None and "built_in" in findings)


def probed_trigger(findings: dict[str, Any], other_is_steady: bool) -> str | None:
    words = [CAUSES[cause] for cause in findings.get("causes", [])]
    if len(set(findings.get("counts", {}).values())) > 1:
        words.insert(0, row_counts(findings, other_is_steady))
    for name, (first, last) in findings.get("spans", {}).items():
        words.append(SPANS[name][last is not None].format(first, last))
    return ", ".join(words) or None


def row_counts(findings: dict[str, Any], other_is_steady: bool) -> str:
    labels: dict[int, int] = findings["counts"]
    counts = sorted(labels)
    # The usual bits are the built-in's, or else the other side's. With neither to go by, they are
    # a lone row's if there is one other kind, and a large call's if there are many.
    ends = [labels[counts[-1]], labels[counts[0]]]
    unlike = [label for label in [*ends, *labels.values()] if label != findings["observed"]]
    usual = unlike[0] if other_is_steady else ends[len(set(labels.values())) == 2]
    if findings.get("built_in") in labels.values():
        usual = findings["built_in"]
    runs = [(odd, list(run)) for odd, run in groupby(counts, lambda n: labels[n] != usual)]
    odd = [run for is_odd, run in runs if is_odd]
    for size in range(2, 257) if len(runs) > 3 else []:
        if len(kinds := {(labels[n] == usual) == (n % size == 0) for n in counts}) == 1:
            return f"at row counts that are {'no ' if kinds.pop() else 'a '}multiple of {size}"
    if len(odd) > 1 and odd[0][0] <= 2 and not runs[-1][0]:
        return f"at some counts of {odd[-1][-1]:,} rows or fewer"
    if len(runs) > 5:
        some = [_listing([n for n in counts if (labels[n] == usual) == it]) for it in (False, True)]
        return f"at row counts such as {some[0]}, but not {some[1]}"
    return " and ".join(span_words(run[0], run[-1], 1, counts[-1], "row") for run in odd)


def span_words(low: int, high: int, least: int | None, greatest: int | None, unit: str) -> str:
    if unit == "row":
        one, below, above = "at {:,} row" + "s" * (high != 1), " or fewer", " or more"
        between = "at {:,} to {:,} rows"
    else:
        one, below, above = f"at {unit} {{:,}}", " or lower", " or higher"
        between = f"at {unit}s {{:,}} to {{:,}}"
    if high == greatest and low != least:
        return one.format(low) + above
    if low == high:
        return one.format(low)
    return one.format(high) + below if low == least else between.format(low, high)


def _listing(counts: Sequence[int]) -> str:
    return ", ".join(map(str, counts[:5]))
