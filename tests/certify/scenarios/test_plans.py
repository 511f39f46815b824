"""What the suites ask for, given what the engines can do. No engine runs here."""

from dataclasses import replace
from typing import get_args

import pytest

from certify.protocol import Activity, Capabilities, Feature, Sampling
from certify.scenarios.accuracy import accuracy_job
from certify.scenarios.scenario import Workload
from certify.scenarios.suites import SUITES

EVERYTHING = Capabilities(("invariant",), features=frozenset(get_args(Feature)), updates=True)
WORKLOAD = Workload(
    prompts=[(1, 2, 3), (4, 5)],
    sampling=Sampling(),
    vocabulary=1000,
    context=8192,
    capabilities={"generation": EVERYTHING, "training": EVERYTHING},
    experts=16,
)


def plan(suite="standard", role="generation", workload=WORKLOAD, **limits):
    capabilities = workload.capabilities | {role: replace(EVERYTHING, **limits)}
    return SUITES[suite](replace(workload, capabilities=capabilities))


def requests(plan):
    return [request for scenario in plan.scenarios for request in scenario.requests]


def named(plan):
    return {scenario.name: scenario for scenario in plan.scenarios}


def decoded_positions(plan):
    return {position for request in requests(plan) for position in request.positions[:-1]}


@pytest.mark.parametrize("suite", ["standard", "full"])
def test_an_engine_that_can_do_everything_is_covered_whole(suite):
    whole = plan(suite)
    assert whole.not_covered == {}
    assert len(named(whole)) == len(whole.scenarios)
    assert named(whole).keys() > named(plan("quick")).keys()
    assert whole.steps == (suite == "full")
    assert decoded_positions(whole) >= {*range(1, 2112), 4096}


def test_full_reaches_the_last_position():
    whole = plan("full", workload=replace(WORKLOAD, context=40_960))
    assert decoded_positions(whole) >= {8192, 16_384, 32_768, 40_958}


def test_one_id_is_one_request_under_one_sampling():
    """Requests that share an id are held to the same bits."""
    whole, seen = plan("full"), {}
    for scenario in [*whole.scenarios, *whole.before_update, *whole.after_update]:
        assert len({request.id for request in scenario.requests}) == len(scenario.requests)
        for request in scenario.requests:
            asked = replace(request, arrival=0), scenario.sampling, scenario.tied_routers
            assert seen.setdefault(request.id, asked) == asked


def test_the_seed_alone_decides_the_tokens():
    other = replace(WORKLOAD, sampling=Sampling(seed=1))
    assert requests(plan()) == requests(plan()) != requests(plan(workload=other))


def test_no_scenario_is_proven_by_an_engine_that_did_nothing():
    unproven = {
        scenario.name
        for scenario in plan("full").scenarios
        if all(expectation.holds(Activity()) for expectation in scenario.expectations)
    }
    # These claim that something did *not* happen. Every scenario must also decode and score.
    assert unproven == {"alone", "cold-cache"}


@pytest.mark.parametrize(
    ("role", "feature", "lost"),
    [
        ("generation", "prefix_cache", {"warm-cache", "partly-warm-cache", "same-prompts"}),
        ("generation", "chunked_prefill", {"aligned-chunks", "off-grid-chunks", "short-chunks"}),
        ("generation", "preemption", {"preemption"}),
        ("generation", "graphs", {"eager"}),
        ("generation", "arrivals", {"arrivals"}),
        ("generation", "batching", {"right-padding", "decoding at 2 to 320 rows"}),
        ("training", "left_padding", {"left-padding"}),
        ("training", "packing", {"packing", "packing-reversed"}),
        ("training", "tied_routers", {"tied-routers"}),
    ],
)
def test_what_an_engine_lacks_is_listed_as_not_covered(role, feature, lost):
    less = plan(role=role, features=EVERYTHING.features - {feature})
    assert lost <= less.not_covered.keys() and not lost & named(less).keys()
    assert named(plan()).keys() - named(less).keys() <= less.not_covered.keys()
    assert {"row-counts", "positions", "powers-of-two"} <= named(less).keys()


def test_full_says_so_if_it_cannot_update():
    less = plan("full", updates=False)
    assert "update" in less.not_covered and not less.steps


@pytest.mark.parametrize("suite", ["standard", "full"])
@pytest.mark.parametrize("most", [40, 300, 1024, 2100, 4096])
def test_no_sequence_outgrows_a_limit(suite, most):
    unchunked = {"most_rows": most, "features": EVERYTHING.features - {"chunked_prefill"}}
    short = replace(WORKLOAD, context=most)
    for less in (
        plan(suite, most_tokens=most),
        plan(suite, **unchunked),
        plan(suite, workload=short),
    ):
        assert max(request.positions.stop for request in requests(less)) <= most
        assert "positions beyond 4,096" in less.not_covered
    job = accuracy_job(short, None, thorough=True)
    assert job.tokens >= 512 and all(
        0 < len(it.prompt) < len(it.sequence) <= most for it in job.requests
    )


def test_counts_beyond_the_most_requests_are_met_as_prefills():
    less = plan(most_requests=256)
    assert "256 requests" in less.not_covered["decoding at 257 to 320 rows"]
    prompts = [len(it.prompt) for it in named(less)["prefill-row-counts"].requests]
    assert prompts == list(range(257, 321))
    assert decoded_positions(less) >= set(range(1, 2112))


def test_a_large_model_needs_fewer_repeats():
    def steps(activations):
        scenario = named(plan(workload=replace(WORKLOAD, activations=activations)))
        return max(request.new_tokens for request in scenario["small-row-counts"].requests)

    assert 32 < steps(48 * 2048) < 50 < 300 < steps(4 * 192)


def test_prefills_end_around_the_delta_rules_chunks_and_decode_crosses_them_all():
    whole = plan(workload=replace(WORKLOAD, chunk=64))
    ends = {len(request.prompt) for request in named(whole)["chunk-edges"].requests}
    assert ends >= {63, 64, 65, 127, 128, 129} and "chunk-edges" not in named(plan())
    assert decoded_positions(whole) >= {*range(63, 2112, 64), *range(64, 2112, 64)}
