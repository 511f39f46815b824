"""vLLM's real engine on the CPU platform, with the invariant kernels."""

import json
from dataclasses import replace

import numpy as np
import pytest

from certify.protocol import Job, Model, Request, Sampling, Schedule
from harnesses.transformers import TransformersHarness
from tests.harnesses.transformers.test_transformers import build
from tests.harnesses.vllm import inside
from tests.harnesses.vllm.forked import apart

slow = pytest.mark.slow


def bits(outcome):
    return [[column.tobytes() for column in vars(it).values()] for it in outcome.completions]


def requests(*lengths, new=6):
    tokens = np.random.default_rng(0).integers(300, size=(len(lengths), max(lengths))).tolist()
    return [Request(10 + i, tuple(tokens[i][:length]), new) for i, length in enumerate(lengths)]


@pytest.mark.parametrize(
    "kind", ["mistral", *(pytest.param(it, marks=slow) for it in ("llama", "qwen2", "granitemoe"))]
)
def test_the_other_architectures_give_the_bits_of_transformers(tmp_path, kind):
    """The trainer stays here: vLLM changes the Transformers classes that it borrows."""
    build(kind).save_pretrained(tmp_path)
    model = Model(kind, json.loads((tmp_path / "config.json").read_text()), tmp_path, None)
    prompts = requests(9, 130, 70)
    generated, digests = apart(inside.generate_and_digest, model, prompts, Schedule(3))

    trainer = TransformersHarness(inside.setup("training", model), lambda _: None)
    trainer.load()
    forced = [
        replace(request, forced=tuple(completion.tokens.tolist()))
        for request, completion in zip(prompts, generated.completions, strict=True)
    ]
    assert bits(trainer.score(Job(forced, Sampling(), Schedule(1)))) == bits(generated)
    assert trainer.weight_digests() == digests


@pytest.mark.parametrize("where", ["model.layers.2", "logits_processor"])
def test_a_reduction_outside_the_kernels_is_noticed(where):
    job = Job(requests(5), Sampling(), Schedule(1))
    assert apart(inside.reductions_with_a_mean_in, where, job) == ["aten.mean"]


def test_each_schedule_happens_and_changes_no_bit():
    schedules = {
        "together": Schedule(4),
        "warm": Schedule(4, warm=True),
        "alone": Schedule(1),
        "chunked": Schedule(4, token_budget=13),
        "preempted": Schedule(4, cache_tokens=9 * 64),
    }
    results = apart(inside.generate, requests(120, 121, 119, 118, new=24), *schedules.values())
    outcomes = dict(zip(schedules, (outcome for outcome, _ in results), strict=True))
    assert all(bits(outcome) == bits(outcomes["alone"]) for outcome in outcomes.values())

    events = {name: +outcome.activity.events for name, outcome in outcomes.items()}
    assert events["together"] == events["alone"] == {}
    assert events["warm"] == {"cache_hit_tokens": 4 * 64}
    assert events["chunked"]["prefill_chunks"] >= 8
    assert events["preempted"]["preemptions"] > 0
    assert max(launch.rows for launch in outcomes["chunked"].activity.launches) == 13
    assert {launch.requests for launch in outcomes["alone"].activity.launches} == {1}


def test_row_keys_name_each_position_once_as_requests_arrive():
    early, late = requests(5, 20)
    late = Request(late.id, late.prompt, late.new_tokens, forced=(7,) * 6, arrival=2)
    [(outcome, keys)] = apart(inside.generate, [early, late], Schedule(2, token_budget=8))
    assert keys[2].tolist() == [[early.id, 6], *([late.id, position] for position in range(7))]
    expected = [[it.id, at] for it in (early, late) for at in range(it.positions.stop - 1)]
    assert sorted(np.concatenate(keys).tolist()) == expected
    assert outcome.completions[1].tokens.tolist() == [7] * 6


@slow
def test_a_wide_batch_and_a_long_prompt_each_take_one_pass():
    [(outcome, _)] = apart(inside.generate, requests(4096, *[2] * 329, new=2), Schedule(330))
    passes = [(launch.requests, launch.rows) for launch in outcome.activity.launches]
    assert passes == [(330, 4096 + 2 * 329), (330, 330)]


def test_a_refit_changes_one_tensor_and_empties_the_prefix_cache():
    job, name = Job(requests(70), Sampling(), Schedule(1)), "model.layers.1.self_attn.v_proj.weight"
    changed, before, after, cold = apart(inside.generate_around_a_refit, job, name)
    assert changed == [name]
    assert before.activity.events["cache_hit_tokens"] == 64
    assert after.activity.events["cache_hit_tokens"] == 0
    assert bits(before) != bits(after) == bits(cold)
    assert (cold.routing[0] >= 0).all()


def test_features_follow_the_options():
    everything = apart(inside.capabilities).features
    off = [f"generation.options.enable_{it}=false" for it in ("prefix_caching", "chunked_prefill")]
    assert everything - apart(inside.capabilities, *off).features == {
        "prefix_cache",
        "chunked_prefill",
    }
    assert "graphs" not in everything
