"""A stack's throughput, and its tax against the engine's other stacks."""

from statistics import median
from typing import Self

from pydantic import JsonValue

from certify.core.schema import Work
from certify.report.record import Record


class Spread(Record):
    median: float
    low: float
    high: float
    rounds: list[float]

    @classmethod
    def of(cls, rounds: list[float]) -> Self:
        return cls(median=median(rounds), low=min(rounds), high=max(rounds), rounds=rounds)


class Measurement(Record):
    """One kind of work at one size. Its maps are by stack."""

    work: Work
    batch_size: int
    length: int  # Of each sequence, when it is finished.
    stack: str  # The config's own.
    tokens_per_second: dict[str, Spread]
    tax: dict[str, Spread]  # The time that `stack` takes for a token, over that of this one.
    graphs: list[str]  # The stacks that replayed a CUDA graph in every pass.

    @property
    def name(self) -> str:
        return f"{self.work}, {self.batch_size:,} x {self.length:,}"

    @property
    def against_stock(self) -> float | None:
        return self.tax["stock"].median if "stock" in self.tax else None


class TimedSide(Record):
    role: str
    engine: str
    stack: str
    device_name: str
    versions: dict[str, str]
    substitutions: list[str]
    settings: dict[str, JsonValue]
    kernel_calls: dict[str, int]


class Bench(Record):
    interleaved: bool  # Otherwise each stack ran all its rounds before the next was loaded.
    measurements: list[Measurement]
    sides: list[TimedSide]
    not_measured: dict[str, str]  # Such as "native generation", and why not.

    @property
    def highest_tax(self) -> float | None:
        taxes = (it.against_stock for it in self.measurements)
        return max((tax for tax in taxes if tax is not None), default=None)
