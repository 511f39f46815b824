"""Run a part of a suite, or one fault of the catalogue."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from certify.scenarios.suites import SUITES
from tests.faults.catalogue import ACCURACY, REFIT, SWEEP
from tests.inline import run_inline

LONG = "row-counts", "positions", "whole-context", "long-context", "large-row-counts"


@contextmanager
def only(*names):
    """Within this, every suite keeps just these scenarios. It updates only if one needs that."""

    def chosen(scenarios):
        return [scenario for scenario in scenarios if scenario.name in names]

    def narrowed(suite):
        def plan(workload):
            whole = suite(workload)
            first, before = chosen(whole.scenarios), chosen(whole.before_update)
            after = [it for it in chosen(whole.after_update) if it not in first]
            steps = whole.steps if before or after else 0
            updates = {"steps": steps, "reloads": bool(before or after) or REFIT in names}
            updates["sweeps_kernels"] = SWEEP in names
            return replace(
                whole, scenarios=first, before_update=before, after_update=after, **updates
            )

        return plan

    with mock.patch.dict(SUITES, {name: narrowed(suite) for name, suite in SUITES.items()}):
        yield


def run_whole(folder, fault, *overrides):
    """Run the fault's suite on workers that share this process's imports."""
    settings = f"suite={fault.suite}", *fault.overrides, *overrides
    if fault.inline:
        return run_inline(folder, *settings, model=fault.model)
    from tests.harnesses.megatron.forked import run_forked

    return run_forked(folder, *settings, model=fault.model)


def run_fault(folder, fault, *overrides):
    """Run only the scenario that exposes it, and a small one for the control."""
    accuracy = f"accuracy={str(fault.scenario == ACCURACY).lower()}"
    small = ["greedy"] * (fault.scenario in (ACCURACY, SWEEP, *LONG))
    with only(*fault.after, *small, fault.scenario):
        return run_whole(folder, fault, accuracy, *overrides)
