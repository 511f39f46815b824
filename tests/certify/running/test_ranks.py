"""Merging the outcomes of a side's ranks."""

import numpy as np
import pytest

from certify.comparison.bits import Comparison
from certify.core.errors import Inconclusive
from certify.protocol import (
    Activity,
    Completion,
    Harness,
    Job,
    Outcome,
    Request,
    Sampling,
    Schedule,
)
from certify.report.evidence import Evidence
from certify.running.jobs import Exchange
from certify.running.ranks import Ranks
from certify.scenarios.scenario import Scenario

JOB = Job([Request(0, (1,), 1, (2,))], Sampling(), Schedule(1))


def merged(*logprobs):
    """One rank for each logprob. None is a rank that holds no result."""

    def outcome(value):
        values = np.array([value], np.float32)
        completion = Completion(np.array([2]), values, values, np.array([0]))
        return Outcome([None if value is None else completion], Activity())

    side = Ranks("training", [], 1, print)
    side.call = lambda *arguments: [outcome(value) for value in logprobs]
    return side.run(Harness.score, JOB)


def count(generated, scored):
    scenario = Scenario("only", JOB.requests, JOB.sampling, JOB.schedule, JOB.schedule)
    pairs = Exchange(scenario, JOB, generated, JOB, scored, []).pairs(0, 0)
    return Comparison(Evidence.from_pairs(pairs)).tokens()


def test_ranks_that_agree_count_once():
    tokens = count(merged(-1, -1), merged(None, -1, -1))
    assert (tokens.compared, tokens.differ) == (1, False)


def test_one_rank_that_disagrees_is_a_mismatch():
    assert count(merged(-1, -1, -1, -2), merged(-1)).mismatched == 1
    assert count(merged(-1), merged(-1, -1, -2, -1)).training_drift == 1


def test_a_request_that_no_rank_answers_is_inconclusive():
    with pytest.raises(Inconclusive, match="no rank"):
        merged(None, None)
