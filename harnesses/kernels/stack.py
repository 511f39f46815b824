"""The set of operators that one side of a run uses, with its replacements and call counts."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from harnesses.kernels.attention import attention
from harnesses.kernels.causal_conv import causal_conv
from harnesses.kernels.combine import combine
from harnesses.kernels.experts import experts, experts_from
from harnesses.kernels.gated_rms_norm import gated_rms_norm
from harnesses.kernels.grouped_linear import grouped_linear, unfused_grouped_linear
from harnesses.kernels.linear import linear
from harnesses.kernels.logprobs import logprobs
from harnesses.kernels.mamba_scan import mamba_scan
from harnesses.kernels.mxfp8_linear import PRODUCTS, with_mxfp8
from harnesses.kernels.rms_norm import rms_norm
from harnesses.kernels.rope import rope
from harnesses.kernels.route import route
from harnesses.kernels.row_parallel_linear import Gather, row_parallel_linear
from harnesses.kernels.squared_relu import squared_relu
from harnesses.kernels.swiglu import swiglu

_BUILT_IN: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "row_parallel_linear": row_parallel_linear,
    "rms_norm": rms_norm,
    "rope": rope,
    "attention": attention,
    "swiglu": swiglu,
    "squared_relu": squared_relu,
    "route": route,
    "grouped_linear": grouped_linear,
    "experts": experts,
    "combine": combine,
    "causal_conv": causal_conv,
    "mamba_scan": mamba_scan,
    "gated_rms_norm": gated_rms_norm,
    "logprobs": logprobs,
}
OPERATORS = tuple(_BUILT_IN)
_INSIDE_EXPERTS = ("linear", "grouped_linear", "swiglu", "squared_relu")


class Kernels:
    """One attribute for each of `OPERATORS`, which runs its replacement or else the built-in.

    A replacement turns off any fusion that contains it, and overriding `call` turns off all. The
    built-in functions know nothing of any stack, so a replacement may wrap the one it replaces.

    Attributes:
        calls: How often each operator was called, by the engine or by another operator.
        inside: Whether an operator is running.
    """

    linear: Callable[..., Tensor]
    row_parallel_linear: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    rope: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    swiglu: Callable[..., Tensor]
    squared_relu: Callable[..., Tensor]
    route: Callable[..., tuple[Tensor, Tensor]]
    grouped_linear: Callable[..., Tensor]
    experts: Callable[..., Tensor]
    combine: Callable[..., Tensor]
    causal_conv: Callable[..., Tensor]
    mamba_scan: Callable[..., Tensor]
    gated_rms_norm: Callable[..., Tensor]
    logprobs: Callable[..., Tensor]

    def __init__(self, replacements: Mapping[str, Callable[..., Any]] | None = None) -> None:
        replacements = replacements or {}
        for name, function in replacements.items():
            if name not in OPERATORS:
                raise ValueError(f"There is no operator {name!r}. Use {', '.join(OPERATORS)}.")
            if not callable(function):
                raise ValueError(f"The replacement for {name} is {function!r}, not a function.")
        self.calls: Counter[str] = Counter()
        self.inside = False
        for name in OPERATORS:
            setattr(self, name, self._entry(name))

        self._replaced = frozenset(replacements)
        self._functions = _BUILT_IN | {"experts": self._experts}
        if "linear" in replacements:
            self._functions["grouped_linear"] = partial(unfused_grouped_linear, self.linear)
            self._functions["row_parallel_linear"] = self._unfused_row_parallel_linear
        self._functions.update(replacements)
        self._functions |= {name: with_mxfp8(self._functions[name]) for name in PRODUCTS}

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

    def _experts(self, *args: Any, **kwargs: Any) -> Tensor:
        parts = self.grouped_linear, self.swiglu, self.squared_relu
        return experts_from(*parts, may_fuse(self, *_INSIDE_EXPERTS), *args, **kwargs)

    def _unfused_row_parallel_linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        slices: int = 1,
        gather: Gather | None = None,
    ) -> Tensor:
        if slices == 1 and gather is None:
            return self.linear(x, weight, bias)
        # `linear` rounds to the dtype, so it cannot supply float32 partials.
        return row_parallel_linear(x, weight, bias, slices, gather)


def may_fuse(kernels: Kernels, *operators: str) -> bool:
    """Whether these operators are the built-in ones, and nothing observes their calls."""
    observed = getattr(kernels.call, "__func__", None) is not Kernels.call
    return not observed and kernels._replaced.isdisjoint(operators)
