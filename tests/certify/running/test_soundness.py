"""Each rule of a sound verdict, shown by a real run that only this rule keeps from passing."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.inline import on_both_sides, run_inline

UNSOUND = "tests.certify.running.unsound"


@pytest.fixture
def run(tmp_path):
    return lambda *overrides, **model: run_inline(
        tmp_path / "run", "device=cpu", *overrides, **model
    )


def only_reason(report):
    assert len(report.reasons) == 1, report.reasons
    return report.reasons[0]


def test_every_schedule_decodes_the_tokens_that_were_sampled_once(run, tmp_path):
    report = run("sampling={temperature: 0.7, top_k: 40, top_p: 0.9}")
    assert report.verdict == "CERTIFIED"
    evidence = load_file(tmp_path / "run/evidence.safetensors")
    sequences = np.split(evidence["token_ids"], evidence["offsets"][1:-1])
    assert len({tuple(sequence) for sequence in sequences}) == 6 < len(sequences)
    mask = evidence["mask"]
    # The control stays out of the evidence and the counts.
    assert mask.sum() == report.tokens.compared == len(sequences) * 8
    assert report.control.mismatched > 0 == report.tokens.mismatched
    assert (evidence["training_processed_logprobs"] != evidence["training_logprobs"])[mask].all()


def test_one_ulp_fails_although_the_kl_is_negligible(run):
    report = run(f"training.kernels.logprobs={UNSOUND}:logprobs_one_ulp_off")
    assert report.verdict == "FAILED"
    assert report.metrics.max_ulp == 1
    assert report.metrics.gen_kl_error < 1e-13
    first = report.scenarios[0].first_bad_tokens[0]
    assert first.sequence == 0 and first.generation_logprob != first.training_logprob


def test_a_logit_that_moves_no_logprob_fails(run):
    report = run(f"training.engine={UNSOUND}:OneLogitOff")
    assert (report.verdict, report.tokens.mismatched) == ("FAILED", 0)
    assert "logits rows differ" in only_reason(report)


def test_raw_logprobs_are_compared_when_the_processed_ones_are_all_zero(run):
    report = run("sampling.top_k=1", f"generation.kernels.linear={UNSOUND}:reversed_linear")
    assert report.verdict == "FAILED"
    assert report.tokens.mismatched > report.tokens.processed_mismatched


def test_a_temperature_that_reaches_one_side_fails(run):
    kernel = f"generation.kernels.logprobs={UNSOUND}:logprobs_without_temperature"
    report = run("sampling.temperature=0.7", kernel)
    assert (report.verdict, report.tokens.mismatched) == ("FAILED", 0)
    assert "processed logprobs differ" in only_reason(report)


def test_a_tolerance_bounds_the_processed_logprobs_too(run):
    kernel = f"generation.kernels.logprobs={UNSOUND}:logprobs_without_temperature"
    report = run("sampling.temperature=0.5", kernel, "tolerance.max_abs_diff=1e-9")
    assert (report.verdict, report.metrics.max_abs_diff) == ("FAILED", 0)
    assert "max_abs_diff of the processed logprobs" in only_reason(report)


def test_a_one_sided_minus_infinity_fails_even_with_a_tolerance(run):
    kernel = f"training.kernels.logprobs={UNSOUND}:logprobs_of_the_best_token_only"
    report = run("sampling.top_k=50", kernel, "tolerance.gen_kl_error=1")
    assert report.verdict == "FAILED"
    assert "not finite" in only_reason(report)


def test_nan_on_both_sides_fails_with_null_metrics(run):
    report = run("accuracy=false", *on_both_sides(f"kernels.rms_norm={UNSOUND}:nan_norm"))
    assert report.verdict == "FAILED"
    assert report.tokens.non_finite == report.tokens.compared > 0
    assert report.metrics.gen_kl_error is None


def test_sides_that_move_together_with_the_batch_fail(run):
    report = run(*on_both_sides(f"engine={UNSOUND}:DriftsWhenAlone"))
    assert (report.verdict, report.tokens.mismatched) == ("FAILED", 0)
    assert report.tokens.generation_drift == report.tokens.training_drift == 2


def test_a_fault_of_small_batches_is_found_alone(run):
    kernel = f"generation.kernels.linear={UNSOUND}:linear_apart_from_small_batches"
    report = run(kernel, "precision.dtype=fp32")
    assert report.verdict == "FAILED"
    assert [it.name for it in report.scenarios if it.tokens.differ] == ["alone-vs-batch"]


class TestAccuracy:
    wrong_norm = on_both_sides(f"kernels.rms_norm={UNSOUND}:norm_without_weight")

    def test_equal_and_wrong_fails(self, run):
        report = run(*self.wrong_norm)
        assert report.verdict == "FAILED"
        whole, alone = report.reasons
        assert "raw logprobs are not right" in whole and "result of rms_norm" in alone
        assert report.accuracy[0].tokens >= 512

    def test_switching_it_off_is_recorded_in_the_scope(self, run):
        report = run(*self.wrong_norm, "accuracy=false")
        assert report.verdict == "CERTIFIED"
        assert "accuracy" in report.scope.not_covered

    def test_a_temperature_that_both_sides_ignore_fails(self, run):
        kernels = on_both_sides(f"kernels.logprobs={UNSOUND}:logprobs_without_temperature")
        report = run("sampling.temperature=0.7", *kernels)
        assert report.verdict == "FAILED"
        whole, alone = report.reasons
        assert "processed logprobs are not right" in whole and "result of logprobs" in alone

    @pytest.mark.parametrize("dtype", ["fp16", "fp32"])
    def test_other_precisions_pass(self, run, dtype):
        report = run(f"precision.dtype={dtype}", "precision.router=fp64", model="tiny-moe")
        assert report.verdict == "CERTIFIED"


@pytest.mark.parametrize(
    ("roles", "engine", "reason"),
    [
        (["training"], "DeafToControl", "did not see the control"),
        (["generation", "training"], "ConstantDigests", "did not see the control"),
        (["generation"], "NeverBatches", "never shared a decode step"),
        (["generation"], "GeneratesByScoring", "never decoded from its cache"),
        (["training"], "ScoresByDecoding", "not a teacher-forced pass"),
        (["generation"], "IgnoresForcedTokens", "did not follow the tokens"),
        (["generation"], "CannotForceOrRepeat", "repeated only"),
        (["training"], "DropsARequest", "answered 5 of 6"),
        (["generation", "training"], "KeepsStockFinalNorm", "aten.mean, a reduction"),
        (["training"], "SkipsTheKernels", "called no invariant kernel"),
    ],
)
def test_an_empty_pass_is_inconclusive(run, roles, engine, reason):
    report = run("accuracy=false", *(f"{role}.engine={UNSOUND}:{engine}" for role in roles))
    assert report.verdict == "INCONCLUSIVE"
    assert reason in report.reasons[0]


def test_an_engine_that_cannot_be_forced_certifies_by_sampling_again(run):
    assert run(f"generation.engine={UNSOUND}:CannotForce").verdict == "CERTIFIED"


def test_a_scenario_beyond_an_engine_is_listed_as_not_covered(run):
    report = run(f"generation.engine={UNSOUND}:CannotBatch")
    assert report.verdict == "CERTIFIED"
    assert list(report.scope.not_covered) == ["alone-vs-batch"]


def test_a_replacement_that_is_never_called_is_inconclusive(run):
    report = run("training.kernels.squared_relu=harnesses.kernels:squared_relu")
    assert report.verdict == "INCONCLUSIVE"
    assert only_reason(report) == "training never called its squared_relu kernel"


def test_a_replacement_reaches_inside_the_experts_and_is_hashed(run):
    report = run(f"training.kernels.linear={UNSOUND}:same_linear", model="tiny-moe")
    assert report.verdict == "CERTIFIED"
    training, generation = report.sides["training"], report.sides["generation"]
    assert training.kernel_calls["linear"] > 4 * training.kernel_calls["grouped_linear"]
    added = training.kernel_sources.keys() - generation.kernel_sources.keys()
    assert {"linear", "replaced/tests/certify/running/unsound.py"} <= added
    assert all(it.startswith("replaced/tests/certify/running/") for it in added - {"linear"})
    assert any("linear replaced by" in text for text in report.scope.substitutions)


@pytest.mark.parametrize(("bound", "verdict"), [(0.1, "WITHIN_TOLERANCE"), (1e-12, "FAILED")])
def test_a_tolerance_never_certifies_unequal_bits(run, bound, verdict):
    report = run("generation.stack=stock", f"tolerance.gen_kl_error={bound}")
    assert report.verdict == verdict
    assert report.tokens.mismatched > 0
