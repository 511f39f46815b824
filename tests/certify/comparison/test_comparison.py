import numpy as np
import pytest

from certify.comparison.bits import Comparison
from certify.comparison.build import build_report
from certify.comparison.metrics import measure, ulp_distance
from certify.comparison.verdict import judge
from certify.protocol import Completion
from certify.report.evidence import Evidence, Pair
from certify.report.schema import Provenance, Scope


def evidence_of(generation, training):
    def completion(logprobs):
        values, zeros = np.array(logprobs, np.float32), np.zeros(len(logprobs), np.int64)
        return Completion(zeros, values, values, zeros)

    return Evidence.from_pairs(
        [Pair(0, 0, 0, (5, 6), completion(generation), completion(training))]
    )


def test_the_two_zeros_differ():
    evidence = evidence_of([-1.0, 0.0], [-1.0, -0.0])
    comparison = Comparison(evidence)
    assert comparison.tokens().mismatched == measure(evidence).max_ulp == 1
    assert comparison.first_bad_tokens(0)[0].position == 3


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_equal_bits_that_are_not_finite_are_bad(value):
    tokens = Comparison(evidence_of([value, -1], [value, -1])).tokens()
    assert (tokens.mismatched, tokens.non_finite) == (0, 1)


def test_ulps_count_across_zero():
    tiny = np.array([np.finfo(np.float32).smallest_subnormal], np.float32)
    assert ulp_distance(tiny, -tiny).tolist() == [3]


def test_metrics_follow_their_definitions():
    g, t = np.array([-0.5, -2.0, -7.25]), np.array([-0.75, -1.0, -7.25])
    d, m = t - g, np.log((np.exp(t) + np.exp(g)) / 2)

    def f(x):
        return np.exp(x) - 1 - x

    assert measure(evidence_of(g, t)).model_dump(exclude={"max_ulp"}) == pytest.approx(
        {
            "gen_kl_error": f(d).mean(),
            "policy_kl_error": f(-d).mean(),
            "token_mult_prob_error": np.exp(abs(d)).mean(),
            "sampling_importance_ratio": np.exp(d).mean(),
            "js_divergence_error": ((f(t - m) + f(g - m)) / 2).mean(),
            "mean_abs_diff": 1.25 / 3,
            "max_abs_diff": 1.0,
        },
        rel=1e-12,
    )


def test_the_kl_of_one_small_difference_does_not_round_to_zero():
    generation = np.full(100_000, -1, np.float32)
    training = generation.copy()
    training.view(np.int32)[0] += 1024
    assert measure(evidence_of(generation, training)).gen_kl_error > 0


def test_no_tokens_is_inconclusive():
    fields = {"scope": Scope(device=None), "config": {}, "provenance": Provenance(source=None)}
    report = build_report(Evidence.from_pairs([]), [], kind="dump", **fields)
    assert judge(report) == ("INCONCLUSIVE", ["no token was compared"])
