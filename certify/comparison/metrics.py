"""How far apart the two sides are. Metrics describe a failure: they never decide equality."""

import numpy as np
from numpy.typing import NDArray

from certify.comparison.bits import bits, finite_or_none
from certify.report.evidence import Evidence
from certify.report.schema import Metrics


def ulp_distance(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.int64]:
    """The number of float32 steps between values. The two zeros are one step apart."""

    def ordered(values: NDArray[np.float32]) -> NDArray[np.int64]:
        integers = bits(values).astype(np.int64)
        return np.where(integers < 0, -1 - (integers & 0x7FFFFFFF), integers)

    return np.abs(ordered(first) - ordered(second))


def measure(evidence: Evidence) -> Metrics:
    generation = evidence.generation_logprobs[evidence.mask]
    training = evidence.training_logprobs[evidence.mask]
    if not len(generation):
        return Metrics.model_validate(dict.fromkeys(Metrics.model_fields))

    def k3(x: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.expm1(x) - x

    with np.errstate(all="ignore"):
        d = training.astype(np.float64) - generation.astype(np.float64)
        # The log of the mean of both probabilities, less the generation logprob.
        middle = np.log1p(np.expm1(d) / 2)
        values = {
            "gen_kl_error": k3(d).mean(),
            "policy_kl_error": k3(-d).mean(),
            "token_mult_prob_error": np.exp(np.abs(d)).mean(),
            "sampling_importance_ratio": np.exp(d).mean(),
            "js_divergence_error": ((k3(d - middle) + k3(-middle)) / 2).mean(),
            "mean_abs_diff": np.abs(d).mean(),
            "max_abs_diff": np.abs(d).max(),
        }
    max_ulp = int(ulp_distance(generation, training).max()) if np.isfinite(d).all() else None
    return Metrics(max_ulp=max_ulp, **{name: finite_or_none(v) for name, v in values.items()})
