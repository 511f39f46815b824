"""Two sides can agree and both be wrong: hold them to a float32 reference as well."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from certify.comparison.bits import finite_or_none
from certify.report.schema import Accuracy

MIN_TOKENS = 512
FACTOR = 1.5
# In a float32 run, stock Transformers is the reference itself and has no error at all.
FLOOR = 1e-4


def assess(
    logprobs: Literal["raw", "processed"],
    scored: NDArray[np.float32],
    stock: NDArray[np.float32],
    reference: NDArray[np.float32],
) -> Accuracy:
    def error(values: NDArray[np.float32]) -> float | None:
        with np.errstate(invalid="ignore"):
            return finite_or_none(np.abs(values.astype(np.float64) - reference).mean())

    stock_error = error(stock)
    return Accuracy(
        logprobs=logprobs,
        tokens=len(reference),
        error=error(scored),
        stock_error=stock_error,
        limit=None if stock_error is None else max(FACTOR * stock_error, FLOOR),
    )
