"""GRPO updates through Megatron's optimizer, and the refits after them."""

import pytest

from tests.faults.running import only
from tests.harnesses.megatron.faulty import STALE
from tests.harnesses.megatron.forked import assert_certified, layout, layouts, run_small

FAULTY = "tests.harnesses.megatron.faulty"
COLOCATED = "placement=colocated"
OVERLAP = [f"training.options.overlap_{it}=true" for it in ("grad_reduce", "param_gather")]


def steps(folder, count, *settings, model="tiny-moe"):
    return run_small(folder / "run", f"steps={count}", *settings, model=model)


@pytest.mark.parametrize(
    ("settings", "shared"),
    [
        pytest.param(layout("training", ep=2), False, id="dedicated"),
        pytest.param([COLOCATED], True, id="one-model"),
        pytest.param(
            [COLOCATED, *layout("generation", ep=2), *layout("training", pp=2)],
            False,
            id="resharded",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            [COLOCATED, *layouts(ep=2), *OVERLAP], True, id="overlap", marks=pytest.mark.slow
        ),
        pytest.param(
            [*layout("generation", tp=2), "training.engine=transformers"],
            False,
            id="from-transformers",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_three_steps_move_the_weights_and_stay_certified(tmp_path, settings, shared):
    report = steps(tmp_path, 3, *settings)
    assert_certified(report)
    assert [refit.step for refit in report.refits] == [0, 1, 2, 3]
    assert all(refit.moved > refit.tensors / 2 for refit in report.refits[1:])
    assert all(refit.shared == shared for refit in report.refits)
    assert sum(it.name == "training-step" for it in report.scenarios) == 3
    assert report.metrics.gen_kl_error == 0


def test_a_refit_with_one_stale_tensor_fails_and_names_it(tmp_path):
    stale = f"generation.engine={FAULTY}:KeepsOneStaleTensor"
    report = steps(tmp_path, 1, stale, *layout("generation", ep=2))
    assert report.verdict == "FAILED"
    assert report.refits[1].differing == [STALE]
    assert (report.divergence.layer, report.divergence.tensor) == (1, STALE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "verdict"), [("megatron", "CERTIFIED"), (f"{FAULTY}:KeepsItsPrefixCache", "FAILED")]
)
def test_a_refit_must_drop_the_prefix_cache(tmp_path, engine, verdict):
    settings = "suite=full", f"generation.engine={engine}", "grpo.learning_rate=1e-3"
    with only("greedy", "fill-cache", "filled-cache", "same-prompts"):
        report = steps(tmp_path, 1, *settings, model="tiny-dense")
    assert report.verdict == verdict and not report.refits[1].differing
