"""Each kind of parallelism, on real ranks. Transformers on one rank gives the expected bits."""

import pytest

from tests.harnesses.megatron.forked import assert_certified, layout, layouts, run_small
from tests.inline import on_both_sides

slow = pytest.mark.slow
SP = {"tp": 2, "sequence_parallel": True}


@pytest.fixture(scope="module")
def transformers_bits(tmp_path_factory):
    digests = {}

    def digest(model):
        if model not in digests:
            folder = tmp_path_factory.mktemp(model) / "run"
            report = run_small(folder, *on_both_sides("engine=transformers"), model=model)
            digests[model] = report.bits_digest
        return digests[model]

    return digest


@pytest.mark.parametrize(
    ("model", "generation", "training"),
    [
        ("tiny-dense", {"pp": 2}, {"pp": 2}),
        ("tiny-moe", {"ep": 2}, {}),
        pytest.param("tiny-dense", {}, {"dp": 2}, marks=slow),
        pytest.param("tiny-moe", {"ep": 2}, {"ep": 2}, marks=slow),
        pytest.param("tiny-moe", {"ep": 4}, {"ep": 2, "pp": 2}, marks=slow),
    ],
    ids=str,
)
def test_ep_pp_and_dp_give_the_bits_of_transformers(
    tmp_path, transformers_bits, model, generation, training
):
    both = layout("generation", **generation) + layout("training", **training)
    report = run_small(tmp_path / "run", *both, model=model)
    assert_certified(report)
    assert report.bits_digest == transformers_bits(model)
    assert "gloo" in [side.collectives for side in report.sides.values()]
    assert any("gloo" in it for it in report.scope.substitutions)
    if model == "tiny-moe":
        assert report.routing.compared > 0 == report.routing.flipped


def test_tp2_has_the_same_bits_against_tp2_and_against_tp1(tmp_path):
    equal = run_small(tmp_path / "equal", *layouts(tp=2), "accuracy=true")
    unequal = run_small(tmp_path / "unequal", *layout("training", tp=2))
    assert_certified(equal)
    assert_certified(unequal)
    assert equal.bits_digest == unequal.bits_digest
    assert [len(side.ranks) for side in unequal.sides.values()] == [1, 2]
    assert equal.accuracy[0].error <= equal.accuracy[0].limit


@pytest.mark.parametrize(
    ("model", "generation", "training"),
    [
        ("tiny-moe", {"ep": 2}, SP | {"etp": 2}),
        pytest.param("tiny-dense", SP, {"pp": 2}, marks=slow),
        pytest.param("tiny-dense", SP | {"pp": 2}, SP | {"pp": 2}, marks=slow),
        pytest.param("tiny-dense", {"tp": 2}, {"tp": 8}, marks=slow),  # Twice the key heads.
        pytest.param("tiny-moe", {"tp": 2, "etp": 2}, {"tp": 2, "ep": 2}, marks=slow),
        pytest.param("tiny-moe", SP | {"ep": 2}, {"ep": 2, "etp": 2}, marks=slow),
    ],
    ids=str,
)
def test_unequal_layouts_certify(tmp_path, model, generation, training):
    both = layout("generation", **generation) + layout("training", **training)
    assert_certified(run_small(tmp_path / "run", *both, model=model))


@pytest.mark.parametrize("role", ["generation", pytest.param("training", marks=slow)])
def test_transformers_agrees_with_megatron_at_tp2(tmp_path, role):
    other = "training" if role == "generation" else "generation"
    settings = f"{other}.engine=transformers", *layout(role, tp=2, ep=2)
    report = run_small(tmp_path / "run", *settings, model="tiny-moe")
    assert_certified(report)
    assert report.routing.compared > 0 == report.routing.flipped


@slow
def test_stages_may_be_uneven(tmp_path):
    uneven = on_both_sides("options.num_layers_in_first_pipeline_stage=1")
    settings = "model.layers=3", "accuracy=true", *layouts(pp=2), *uneven
    assert_certified(run_small(tmp_path / "run", *settings))
