"""One rank of several goes wrong."""

import pytest

from tests.harnesses.megatron.forked import layout, run_small


def with_norm(folder, norm, *settings):
    kernel = f"training.kernels.rms_norm=tests.harnesses.megatron.faulty:{norm}"
    return run_small(folder / "run", kernel, *settings)


def test_a_rank_that_dies_is_named(tmp_path):
    report = with_norm(tmp_path, "norm_that_dies", *layout("training", tp=2))
    assert report.verdict == "INCONCLUSIVE"
    assert "training-rank1 worker was killed" in report.error


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tp", "pp"])
def test_a_rank_that_hangs_is_named_and_not_those_that_wait_for_it(tmp_path, kind):
    report = with_norm(tmp_path, "norm_that_hangs", *layout("training", **{kind: 2}), "timeout=30")
    assert report.verdict == "INCONCLUSIVE"
    assert "training-rank1 worker made no progress" in report.error and "rank0" not in report.error


def test_a_replica_that_disagrees_with_the_first_fails_the_run(tmp_path):
    report = with_norm(tmp_path, "norm_that_differs", *layout("training", dp=2))
    assert report.verdict == "FAILED"
    assert 0 < report.tokens.mismatched < report.tokens.compared
