"""How far apart the two sides are. Metrics describe a failure: they never decide equality."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from certify.comparison.bits import bits, finite_or_none, repeats
from certify.core.schema import ROLES
from certify.report.evidence import Evidence
from certify.report.schema import Metrics


def finite_ulps(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.int64]:
    """-1 where either is not finite."""
    return np.where(np.isfinite(first) & np.isfinite(second), ulp_distance(first, second), -1)


def ulp_distance(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.int64]:
    """The number of float32 steps between values. The two zeros are one step apart."""

    def ordered(values: NDArray[np.float32]) -> NDArray[np.int64]:
        integers = bits(values).astype(np.int64)
        return np.where(integers < 0, -1 - (integers & 0x7FFFFFFF), integers)

    return np.abs(ordered(first) - ordered(second))


@dataclass(frozen=True)
class Sums:
    """What the metrics need of some tokens. Those of two sets of tokens add up."""

    count: int = 0
    totals: dict[str, float] = field(default_factory=dict)
    max_abs_diff: float = 0.0  # NaN or infinite, if any value was.
    max_ulp: int = 0

    @classmethod
    def of(cls, evidence: Evidence) -> "Sums":
        mask = evidence.mask
        return cls.between(evidence.generation_logprobs[mask], evidence.training_logprobs[mask])

    @classmethod
    def between(cls, generation: NDArray[np.float32], training: NDArray[np.float32]) -> "Sums":
        if not len(generation):
            return cls()
        with np.errstate(all="ignore"):
            d = training.astype(np.float64) - generation.astype(np.float64)
            # The log of the mean of both probabilities, less the generation logprob.
            middle = np.log1p(np.expm1(d) / 2)
            totals = {
                "gen_kl_error": _k3(d).sum(),
                "policy_kl_error": _k3(-d).sum(),
                "token_mult_prob_error": np.exp(np.abs(d)).sum(),
                "sampling_importance_ratio": np.exp(d).sum(),
                "js_divergence_error": ((_k3(d - middle) + _k3(-middle)) / 2).sum(),
                "mean_abs_diff": np.abs(d).sum(),
            }
        return cls(
            len(d),
            {name: float(total) for name, total in totals.items()},
            float(np.abs(d).max()),
            int(ulp_distance(generation, training).max()),
        )

    def __add__(self, other: "Sums") -> "Sums":
        if not (self.count and other.count):
            return self if self.count else other
        return Sums(
            self.count + other.count,
            {name: total + other.totals[name] for name, total in self.totals.items()},
            float(np.maximum(self.max_abs_diff, other.max_abs_diff)),
            max(self.max_ulp, other.max_ulp),
        )

    def metrics(self) -> Metrics:
        if not self.count:
            return Metrics.model_validate(dict.fromkeys(Metrics.model_fields))
        largest = finite_or_none(self.max_abs_diff)
        return Metrics(
            max_abs_diff=largest,
            max_ulp=None if largest is None else self.max_ulp,
            **{name: finite_or_none(total / self.count) for name, total in self.totals.items()},
        )


def measure(evidence: Evidence) -> Metrics:
    return Sums.of(evidence).metrics()


def measure_gaps(evidence: Evidence) -> dict[str, Metrics]:
    """Between the sides' processed logprobs, and between each side's first and later results."""
    mask = evidence.mask
    pairs = {
        "processed": (
            evidence.generation_processed_logprobs[mask],
            evidence.training_processed_logprobs[mask],
        )
    }
    origin = np.full(len(mask), -1)
    for first, span, shared in repeats(evidence):
        origin[span][:shared] = np.arange(first.start, first.start + shared)
    later = np.flatnonzero((origin >= 0) & mask & mask[origin])
    for role in ROLES if len(later) else ():
        for name in role, f"{role}_processed":
            values = getattr(evidence, f"{name}_logprobs")
            pairs[f"{name}_drift"] = values[origin[later]], values[later]
    return {name: Sums.between(*pair).metrics() for name, pair in pairs.items()}


def _k3(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.expm1(x) - x
