"""Say when a fault strikes: from a probe of the operator, or else from the rows that were seen."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from certify.localising.difference import Difference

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
LEAST = {
    "position": "at position {:,} or later",
    "keys": "at {:,} keys or more",
    "sequences": "at {:,} sequences or more",
}
FEWEST_ROWS = 4  # Fewer distinct rows that differ always lie in some narrow range.
CHANCE = 1e-3  # A range is reported if the rows outside it would agree by luck less often.


def varies(findings: dict[str, Any]) -> bool:
    """Whether a probe got two results for one row."""
    return bool(findings.get("causes")) or len(set(findings.get("counts", {}).values())) > 1


def probed_trigger(findings: dict[str, Any], other_is_steady: bool) -> str | None:
    words = [CAUSES[cause] for cause in findings.get("causes", [])]
    if len(set(findings.get("counts", {}).values())) > 1:
        words.insert(0, _row_counts(findings, other_is_steady))
    words += [LEAST[name].format(value) for name, value in findings.get("least", {}).items()]
    return ", ".join(words) or None


def _row_counts(findings: dict[str, Any], other_is_steady: bool) -> str:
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
    return " and ".join(_span(run[0], run[-1], 1, counts[-1], "row") for run in odd)


def observed_trigger(difference: Difference, suspects: Sequence[str]) -> str | None:
    """The range of a quantity outside which the most rows agree, if that is beyond chance."""
    bad = difference.bad
    if len(np.unique(difference.first["content"][bad])) < FEWEST_ROWS:
        return None
    quantities = []
    for rows, row in zip((difference.first, difference.second), difference.example, strict=True):
        if (role := difference.traces[row["trace"]].role) in suspects:
            quantities += [(rows["rank"], "rank", role), (rows["rows"], "row", role)]
    best, most = None, 0
    for values, unit, side in [*quantities, (difference.first["position"], "position", None)]:
        low, high = int(values[bad].min()), int(values[bad].max())
        inside = (low <= values) & (values <= high)
        outside = int(np.count_nonzero(~inside))
        if outside > most and (1 - bad[inside].mean()) ** outside < CHANCE:
            # An end counts as open unless enough rows lie beyond it.
            ends = [(low, values < low), (high, values > high)]
            open_ends = [
                end if (1 - bad[inside].mean()) ** beyond.sum() >= CHANCE else None
                for end, beyond in ends
            ]
            where = _span(low, high, open_ends[0], open_ends[1], unit)
            best, most = f"seen only {where}" + (f" of {side}" if side else ""), outside
    return best


def _span(low: int, high: int, least: int | None, greatest: int | None, unit: str) -> str:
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
