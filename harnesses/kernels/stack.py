"""The set of operators that one side of a run uses, with its replacements and call counts."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch import Tensor

from harnesses.kernels.experts import ACTIVATIONS, experts_from
from harnesses.kernels.mxfp8_linear import with_mxfp8
from harnesses.kernels.record import Operator
from harnesses.operators import REGISTRY

RECORDS: dict[str, Operator] = {name: import_module(it).OPERATOR for name, it in REGISTRY.items()}
OPERATORS = tuple(RECORDS)


class Kernels:
    """One attribute for each of `OPERATORS`, which runs its replacement or else the built-in.

    A replacement turns off any fusion that contains it, and overriding `call` turns off all. The
    built-in functions know nothing of any stack, so a replacement may wrap the one it replaces.

    Attributes:
        calls: How often each operator was called, by the engine or by another operator.
        inside: Whether an operator is running.
    """

    if TYPE_CHECKING:

        def __getattr__(self, operator: str) -> Callable[..., Any]: ...

    def __init__(self, replacements: Mapping[str, Callable[..., Any]] | None = None) -> None:
        replacements = replacements or {}
        for name, function in replacements.items():
            if name not in OPERATORS:
                raise ValueError(f"There is no operator {name!r}. Use {', '.join(OPERATORS)}.")
            if not callable(function):
                raise ValueError(f"The replacement for {name} is {function!r}, not a function.")
        self.calls: Counter[str] = Counter()
        self.inside = False
        self._replaced = frozenset(replacements)
        self._functions: dict[str, Callable[..., Any]] = {}
        for name, record in RECORDS.items():
            setattr(self, name, self._entry(name))
            function = replacements[name] if name in replacements else self._built_in(name, record)
            self._functions[name] = with_mxfp8(function) if record.mxfp8 else function

    def call(self, operator: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs one operator. Every call passes through here, so a tracer overrides this alone."""
        self.calls[operator] += 1
        was_inside, self.inside = self.inside, True
        try:
            return self._functions[operator](*args, **kwargs)
        finally:
            self.inside = was_inside

    def _entry(self, operator: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call(operator, *args, **kwargs)

    def _built_in(self, name: str, record: Operator) -> Callable[..., Any]:
        if record.unfused and self._replaced.intersection(record.parts):
            return partial(record.unfused, *map(self._entry, record.parts))
        return self._experts if name == "experts" else record.function

    def _experts(self, *args: Any, **kwargs: Any) -> Tensor:
        """Its parts go through the stack even if none is replaced, for a tracer to see them."""
        parts = self.grouped_linear, {name: getattr(self, name) for name in ACTIVATIONS}
        return experts_from(*parts, may_fuse(self, *RECORDS["experts"].parts), *args, **kwargs)


def may_fuse(kernels: Kernels, *operators: str) -> bool:
    """Whether these operators are the built-in ones, and nothing observes their calls."""
    observed = getattr(kernels.call, "__func__", None) is not Kernels.call
    return not observed and kernels._replaced.isdisjoint(operators)
