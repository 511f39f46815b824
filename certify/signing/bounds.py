"""A gate's bound on the tax. What was not measured never meets it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from certify.core.errors import UsageError
from certify.core.schema import Work
from certify.report.schema import Report


@dataclass(frozen=True)
class TaxBound:
    work: str | None  # None bounds all of it.
    ratio: float

    @classmethod
    def parse(cls, text: str) -> "TaxBound":
        work, named, number = text.rpartition("=")
        try:
            ratio = float(number)
        except ValueError:
            ratio = math.nan
        if not 0 < ratio < math.inf or (named and work not in get_args(Work)):
            raise UsageError(
                f"--max-tax {text!r} is not RATIO or WORK=RATIO, such as 1.1 or decode=1.02. "
                f"WORK is one of {', '.join(get_args(Work))}."
            )
        return cls(work or None, ratio)

    def unmet(self, report: Report) -> Iterator[str]:
        if report.bench is None:
            why = report.scope.not_covered.get("bench", "run with bench.enabled=true")
            yield f"the report has no tax: {why}"
            return
        bounded = [it for it in report.bench.measurements if self.work in (None, it.work)]
        if not bounded:
            yield f"the report has no tax for {self.work or 'any work'}: see bench.roles"
        for it in bounded:
            if (tax := it.against_stock) is None:
                yield f"{it.name} was not timed against stock"
            elif tax > self.ratio:
                yield f"the tax of {it.name} is {tax:.4f}, above {self.ratio:g}"
