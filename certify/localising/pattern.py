"""What the traced rows that differ have in common. It may be a coincidence, and is no trigger."""

from collections.abc import Sequence

import numpy as np

from certify.localising.difference import Difference
from certify.localising.trigger import span_words

FEWEST_ROWS = 4  # Fewer distinct rows that differ always lie in some narrow range.
CHANCE = 1e-3


def beyond_chance(rate: float, agreeing: int) -> bool:
    """Whether a fault that changes this share of its rows would have changed one of so many."""
    return bool((1 - rate) ** agreeing < CHANCE)


def observed_pattern(difference: Difference, suspects: Sequence[str]) -> str | None:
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
        # The first position has no rotation and a single key, so it escapes most faults.
        outside = int(np.count_nonzero(~inside & ((values > 0) | (unit != "position"))))
        if outside > most and beyond_chance(bad[inside].mean(), outside):
            where = span_words(low, high, None, None, unit)
            best, most = where + (f" of {side}" if side else ""), outside
    return best
