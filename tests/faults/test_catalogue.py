"""Every planted fault is caught: here by its own scenario, and in the slow tests by its suite."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.certify.samples import certify
from tests.faults.catalogue import ACCURACY, FAULTS, SWEEP, UPGRADE
from tests.faults.running import LONG, run_fault, run_whole

each_fault = pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)

# `explain` may name a later layer than the first that has the fault. These move a norm's sum by one
# rounding, which the first layers' rows may round away. PyTorch's sums, and so the layer, depend
# on the processor.
TRACED_TO_A_LATER_LAYER = {"norm-from-256-rows", "norm-from-5-to-7-rows"}
# Wrong on both sides, and yet some scenarios make the sides differ as well.
ALSO_DIFFERS = {
    "attention-scale-at-length",  # Its trigger is the longest sequence of a call.
    "window-off-by-one",  # The generator's sliding cache has dropped the extra key.
}


def assert_caught(report, fault, differs=False):
    assert (report.verdict, report.error) == (fault.verdict, None), report.reasons
    if fault.scenario == ACCURACY:
        assert report.tokens.differ == differs
        checks = *report.accuracy, *report.operator_accuracy
        assert any(check.error > check.limit for check in checks)
        return
    if fault.scenario == SWEEP:  # On other weights, a scenario may happen to show it first.
        assert report.kernel_faults or report.tokens.differ
        return
    if fault.tensor:
        assert report.refits[-1].differing[0] == fault.tensor
        return
    scenario = [it for it in report.scenarios if it.name == fault.scenario][-1]
    if fault.verdict == "INCONCLUSIVE":
        assert scenario.unmet
    else:
        assert scenario.tokens.differ if fault.operator else scenario.tokens.non_finite


@each_fault
def test_a_fault_is_caught_by_its_scenario(tmp_path, fault):
    shallow = ["model.layers=2"] * (fault.scenario in LONG)
    assert_caught(run_fault(tmp_path / "run", fault, *shallow), fault)


def test_an_upgrade_certifies_and_compare_shows_it(tmp_path, capsys):
    runs = {"before": replace(UPGRADE, overrides=()), "after": UPGRADE}
    for name, fault in runs.items():
        assert run_fault(tmp_path / name, fault).verdict == "CERTIFIED"
    folders = [tmp_path / name for name in runs]
    assert certify(capsys, "compare", *folders, "--require-same-bits")[0] == 1
    assert certify(capsys, "compare", folders[0], folders[0], "--require-same-bits")[0] == 0


def test_the_manual_lists_every_fault():
    manual = (Path(__file__).parents[2] / "docs/suites.md").read_text()
    for fault in *FAULTS, UPGRADE:
        (row,) = (line for line in manual.splitlines() if f"| `{fault.name}` |" in line)
        assert fault.scenario in row and (fault.operator or "") in row


@pytest.mark.slow
@pytest.mark.parametrize("fault", [it for it in FAULTS if it.operator], ids=lambda it: it.name)
def test_a_fault_is_traced_to_its_layer_and_operator(tmp_path, fault):
    found = run_fault(tmp_path / "run", fault, "explain=true").divergence
    assert (found.operator, found.tensor) == (fault.operator, fault.tensor)
    assert found.layer in (range(3) if fault.name in TRACED_TO_A_LATER_LAYER else [fault.layer])


@pytest.mark.slow
@each_fault
def test_a_fault_is_caught_by_its_whole_suite(tmp_path, fault):
    """On as few layers as hold the fault. Any scenario may be the one that shows it."""
    report = run_whole(tmp_path / "run", fault, f"model.layers={max(2, (fault.layer or 0) + 1)}")
    if fault.operator and not fault.tensor:
        assert (report.verdict, report.error, report.tokens.differ) == ("FAILED", None, True)
    else:
        assert_caught(report, fault, fault.name in ALSO_DIFFERS)
