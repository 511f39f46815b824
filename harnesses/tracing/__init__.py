"""Replay a job while hashing each token's row between operators. See docs/explain.md."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

from certify.protocol import Job, TracedModule
from harnesses.base import TorchHarness
from harnesses.tracing.capture import Capture, Focus
from harnesses.tracing.modules import ModuleSites
from harnesses.tracing.sketches import Sketcher
from harnesses.tracing.tracer import Tracer


def trace(
    harness: TorchHarness,
    method: str,
    job: Job,
    watched: dict[int, int],
    focus: dict[str, Any] | None = None,
    positions: Sequence[int] | None = None,
    order: Sequence[TracedModule] | None = None,
) -> dict[str, Any] | None:
    """Run `generate` or `score`, and hash the first `watched[id]` positions of each request.

    With a `focus`, also take the operator that made one row apart, on its real inputs. With
    `positions`, watch only those, and also sketch their values. An engine with no `sites` module
    gives None, and so does an unknown family without the `order` of its modules.
    """
    if harness.spec.has_blocks:
        sites = _engine_sites(harness)
    else:
        sites = ModuleSites(order, len(harness.spec.layers)) if order else None
    if sites is None:
        return None
    arguments = harness, sites, watched
    tracer: Tracer
    if focus:
        tracer = Capture(*arguments, Focus(**focus))
    else:
        tracer = Tracer(*arguments) if positions is None else Sketcher(*arguments, positions)
    with tracer.attached():
        outcome = getattr(harness, method)(job)
    return tracer.result(job, outcome)


def _engine_sites(harness: TorchHarness) -> Any:
    """The `sites` module beside the harness's class, or beside one of its bases."""
    for kind in type(harness).__mro__:
        package = kind.__module__.rpartition(".")[0]
        if package and importlib.util.find_spec(f"{package}.sites"):
            return importlib.import_module(f"{package}.sites")
    return None
