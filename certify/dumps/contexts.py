"""Whether both sides saw the same tokens. Equal logprobs mean nothing if they did not."""

from typing import Any

from certify.comparison.bits import common_prefix
from certify.core.errors import UsageError
from certify.dumps.vectors import vector

CONTEXTS = ("generation_ids", "training_ids")


def first_difference(generation: Any, training: Any) -> str | None:
    """Where one sample's two rows of ids part, if it has them. Negative ids are padding."""
    if generation is None and training is None:
        return None
    if generation is None or training is None:
        raise UsageError(f"found only one of {' and '.join(CONTEXTS)}. Give both, or neither.")
    rows = []
    for name, row in zip(CONTEXTS, (generation, training), strict=True):
        nested = isinstance(row, list) and len(row) == 1 and isinstance(row[0], list)
        ids = vector(row[0] if nested else row, name, "token ids")
        rows.append(ids[ids >= 0])
    position = common_prefix(*rows)
    if position == len(rows[0]) == len(rows[1]):
        return None
    saw = [f"token {row[position]}" if position < len(row) else "no more" for row in rows]
    return f"at position {position}: generation saw {saw[0]}, and training {saw[1]}"
