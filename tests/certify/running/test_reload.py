"""The refit of `standard`, which needs no optimizer."""

import pytest

from certify.running import sides
from tests.end_to_end.command import run
from tests.faults.catalogue import BOTH, GENERATION, engine
from tests.faults.running import only
from tests.inline import run_inline

SMALL = "suite=standard", "model.layers=2", "accuracy=false"


@pytest.fixture
def in_turns(tmp_path, monkeypatch):
    """As a large model does. Returns the report, and the most sides that were loaded at once."""
    monkeypatch.setattr(sides, "SMALL_MODEL", 0)
    use, loaded = sides.Sides.use, []

    def counting(self, role):
        side = use(self, role)
        loaded.append(sum(it.loaded for it in self.open.values()))
        return side

    monkeypatch.setattr(sides.Sides, "use", counting)

    def take_turns(*overrides):
        with only("greedy", "fill-cache", "same-prompts"):
            return run_inline(tmp_path / "run", *SMALL, *overrides), max(loaded)

    return take_turns


def test_it_needs_only_one_side_loaded_at_a_time(in_turns):
    report, most = in_turns()
    assert (report.verdict, most) == ("CERTIFIED", 1), report.reasons
    (refit,) = report.refits
    assert refit.moved == refit.tensors and not refit.trained
    assert [it.step for it in report.scenarios] == [0, 0, 1]


def test_a_fault_after_it_is_traced_in_a_new_process(in_turns):
    report, most = in_turns(*engine(GENERATION, "PacksOnlyAtLoad"), "explain=true")
    assert (report.verdict, most) == ("FAILED", 1)
    assert (report.divergence.layer, report.divergence.operator) == (1, "linear")


@pytest.mark.slow
def test_a_refit_from_the_trainer_that_narrows_the_routers_bias_is_named(tmp_path):
    narrows = engine(GENERATION, "NarrowsWhatItIsSent")
    report = run(tmp_path / "run", "tiny-hybrid", "steps=1", *narrows, exits=1)
    assert report["divergence"]["tensor"].endswith("gate.e_score_correction_bias")


def test_colocated_generation_fills_its_cache_after_the_trainers_restart(tmp_path):
    stale = "placement=colocated", *engine(BOTH, "KeepsItsPrefixCache")
    with only("fresh-process", "fill-cache", "same-prompts"):
        report = run_inline(tmp_path / "run", *SMALL, *stale)
    assert [it.name for it in report.scenarios if it.tokens.differ] == ["same-prompts"]
