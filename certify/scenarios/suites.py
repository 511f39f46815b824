"""The suites, by name."""

from collections.abc import Callable

from certify.scenarios.quick import quick
from certify.scenarios.scenario import Plan, Workload

SUITES: dict[str, Callable[[Workload], Plan]] = {"quick": quick}
