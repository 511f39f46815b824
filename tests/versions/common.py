import pytest

# Each with the settings that shorten it. Transformers 5.5.3 has no MLP layer for a hybrid.
MODELS = pytest.mark.parametrize(
    ("model", "layers"),
    [
        ("tiny-dense", "model.layers=2"),
        ("tiny-moe", "model.layers=2"),
        ("tiny-hybrid", "model.layers=3"),
    ],
    ids=["dense", "moe", "hybrid"],
)
STOCK = "generation.stack=stock", "training.stack=stock", "model.layers=2"


def assert_certified(report):
    assert report.verdict == "CERTIFIED", (report.reasons, report.error)
    assert report.tokens.compared > 0 == report.tokens.mismatched
    assert not any("untested" in line for line in report.scope.substitutions)


def assert_certified_through_a_step(report):
    assert_certified(report)
    assert {scenario.step for scenario in report.scenarios} == {0, 1}
    assert report.refits[-1].moved > 0


def assert_failed(report):
    assert (report.verdict, report.error) == ("FAILED", None), report.reasons
    assert report.tokens.mismatched > 0
