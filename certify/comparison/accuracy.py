"""Two sides can agree and both be wrong: hold them to a float32 reference as well."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from certify.comparison.bits import finite_or_none
from certify.core.schema import Config
from certify.protocol import OperatorErrors
from certify.report.schema import Accuracy, OperatorAccuracy

MIN_TOKENS = 512
FACTOR = 1.5
# In a float32 run, stock Transformers is the reference itself and has no error at all.
FLOOR = 1e-4
ROUNDOFF = {"bf16": 2**-8, "fp16": 2**-11, "fp32": FLOOR}  # Any operator may err by this much.
STRETCH = 64  # Positions that are judged together.
QUANTILE = 0.9  # Of their rows' errors. A near tie among experts may go either way in a few.
ACROSS_RANKS = "row_parallel_linear", "experts", "combine"
OPERATOR_CHECK = "accuracy of each operator"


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


def assess_operators(errors: Iterable[OperatorErrors], config: Config) -> list[OperatorAccuracy]:
    """For each operator, the layer and the stretch of positions where it does worst."""
    worst: dict[str, OperatorAccuracy] = {}
    for check in (check for each in errors for check in _stretches(each, config)):
        if check.excess > worst.setdefault(check.operator, check).excess:
            worst[check.operator] = check
    return list(worst.values())


def _stretches(errors: OperatorErrors, config: Config) -> Iterator[OperatorAccuracy]:
    floor, side = ROUNDOFF[config.precision.dtype], config.training
    if side.stack != "invariant" and errors.operator in ACROSS_RANKS:
        floor *= math.sqrt(max(side.layout.tp, side.layout.etp))  # Each rank's share is rounded.
    quantile = 1 if errors.operator == "logprobs" else QUANTILE  # One token id may be special.
    both = np.stack([errors.trainer, errors.stock])
    for stretch in np.array_split(both, max(1, both.shape[1] // STRETCH), axis=1):
        with np.errstate(invalid="ignore"):
            error, stock = map(finite_or_none, np.quantile(stretch, quantile, axis=1))
        if stock is not None:
            yield OperatorAccuracy(
                operator=errors.operator,
                layer=errors.layer,
                error=error,
                stock_error=stock,
                limit=max(FACTOR * stock, floor),
            )
