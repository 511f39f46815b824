"""GRPO steps, refits and routing, on Transformers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from certify.core.errors import UsageError
from certify.protocol import Completion
from certify.running.rollouts import advantages
from tests.certify.running.stale import STALE
from tests.end_to_end.command import certify, run
from tests.inline import on_both_sides, run_inline

FAULTY = "tests.certify.running.stale"
SHORT = ["model.name=tiny-moe", "sampling.max_new_tokens=8", "accuracy=false"]


@pytest.mark.slow
def test_dedicated_steps_move_the_weights_and_stay_certified(tmp_path):
    report = run(tmp_path / "run", *SHORT, "steps=3")
    assert [refit["step"] for refit in report["refits"]] == [0, 1, 2, 3]
    assert all(it["moved"] > it["tensors"] / 2 for it in report["refits"][1:])
    assert not any(refit["shared"] for refit in report["refits"])
    assert report["routing"]["compared"] > 0 == report["routing"]["flipped"]
    assert sum(it["name"] == "training-step" for it in report["scenarios"]) == 3
    # The same request has other logits after each update.
    evidence = load_file(tmp_path / "run/evidence.safetensors")
    digests = np.split(evidence["generation_digests"], evidence["offsets"][1:-1])
    assert len({digests[index][-8] for index in np.flatnonzero(evidence["request"] == 0)}) == 4
    assert certify("verify", tmp_path / "run").returncode == 0


def test_a_refit_with_one_stale_tensor_fails_and_names_it(tmp_path):
    engine = f"generation.engine={FAULTY}:KeepsOneStaleTensor"
    report = run(tmp_path / "run", *SHORT, "steps=1", engine, exits=1)
    assert report["refits"][1]["differing"] == [STALE]
    assert (report["divergence"]["layer"], report["divergence"]["tensor"]) == (2, STALE)
    assert any(STALE in reason for reason in report["reasons"])


def test_colocated_steps_share_one_model(tmp_path):
    report = run_inline(tmp_path / "run", *SHORT, "steps=3", "placement=colocated")
    assert report.verdict == "CERTIFIED"
    assert all(refit.shared for refit in report.refits)
    generation, training = (side.kernel_calls["logprobs"] for side in report.sides.values())
    assert generation > training > 0


def test_a_step_that_moves_no_weight_is_inconclusive(tmp_path):
    settings = ["steps=1", "placement=colocated", "grpo.learning_rate=0"]
    report = run_inline(tmp_path / "run", *SHORT, *settings)
    assert (report.verdict, report.reasons) == ("INCONCLUSIVE", ["step 1 moved no weight"])


def test_the_forward_pass_of_the_update_must_agree_too(tmp_path):
    engines = on_both_sides(f"engine={FAULTY}:TrainsOnOtherBits")
    report = run_inline(tmp_path / "run", *SHORT, "steps=1", "placement=colocated", *engines)
    assert report.verdict == "FAILED"
    assert [it.name for it in report.scenarios if it.tokens.differ] == ["training-step"]


def test_a_flipped_expert_fails_even_where_no_logprob_shows_it(tmp_path):
    engine = f"training.engine={FAULTY}:FlipsAnExpertThatNoLogprobSees"
    report = run_inline(tmp_path / "run", *SHORT, engine)
    assert (report.verdict, report.tokens.differ) == ("FAILED", False)
    assert report.routing.flipped > 0


@pytest.mark.parametrize("training", ["invariant", "stock"])
def test_router_replay_removes_the_flips_and_is_stated(tmp_path, training):
    generation = "stock" if training == "invariant" else "invariant"
    stacks = [f"generation.stack={generation}", f"training.stack={training}"]
    free = run_inline(tmp_path / "free", *SHORT, *stacks)
    replayed = run_inline(tmp_path / "replayed", *SHORT, *stacks, "router_replay=true")
    assert free.routing.flipped > 0 == replayed.routing.flipped
    assert replayed.routing.replayed and not free.routing.replayed
    assert replayed.metrics.mean_abs_diff < free.metrics.mean_abs_diff
    assert any("router replay" in text for text in replayed.scope.substitutions)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("placement=colocated generation.stack=stock", "generation.stack .* would be ignored"),
        ("placement=colocated generation.options.env.A=1", "options.env .* would be ignored"),
        ("placement=colocated generation.kernels.linear=a:b", "kernels .* would be ignored"),
        ("router_replay=true", "has no experts"),
        ("training.layout={dp: 2, ep: 4}", "does not divide"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, settings, message):
    overrides = [settings] if "{" in settings else settings.split()
    with pytest.raises(UsageError, match=message):
        run_inline(tmp_path / "run", *overrides)


def test_advantages_are_standardised_within_each_group():
    samples = [Completion(np.array([token]), None, None, None) for token in (1, 3, 50, 10)]
    assert advantages(samples, 2) == pytest.approx([-1, 1, 1, -1], rel=1e-5)
