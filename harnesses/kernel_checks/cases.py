"""The calls that one rank of a side makes for a model: each operator, at each of its shapes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from certify.protocol import Setup
from harnesses.kernels import OPERATORS
from harnesses.models import hybrid
from harnesses.models.architecture import expert_count, head_size, rotary_table
from harnesses.tracing.points import expert_shape, has_experts

ELEMENT = 200  # A value that passes through memory costs about this many multiplications.


@dataclass(frozen=True)
class Case:
    operator: str
    label: str
    shape: tuple[Any, ...]  # For the operator's `sample`.
    work: int  # Roughly the floating-point operations of one row.


def model_cases(setup: Setup, config: Any) -> list[Case]:
    shapes = Shapes(setup, config)
    cases = [*shapes.shared(), *(shapes.hybrid() if hybrid.is_hybrid(config) else shapes.gated())]
    distinct = {(case.operator, case.label): case for case in cases}
    return sorted(distinct.values(), key=lambda case: OPERATORS.index(case.operator))


class Shapes:
    def __init__(self, setup: Setup, config: Any) -> None:
        self.setup, self.config, self.layout = setup, config, setup.side.layout
        self.width, self.tp, self.head = config.hidden_size, self.layout.tp, head_size(config)
        self.heads = config.num_attention_heads // self.tp
        self.key_heads = max(1, config.num_key_value_heads // self.tp)
        self.fuses = setup.side.engine != "transformers"

    def shared(self) -> Iterator[Case]:
        queries, keys = self.heads * self.head, self.key_heads * self.head
        yield from self._columns(queries, keys, keys)
        yield self._row_parallel(queries)
        shape = self.heads, self.key_heads, self.head
        yield Case("attention", "{} heads over {}, of {}".format(*shape), shape, 4 * queries)
        vocabulary = self.config.vocab_size
        yield from self._columns(-(-vocabulary // self.tp))
        yield _elementwise("logprobs", vocabulary, False)
        yield Case("logprobs", f"{vocabulary}, truncated", (vocabulary, True), 5000 * vocabulary)

    def gated(self) -> Iterator[Case]:
        config, inner = self.config, self.config.intermediate_size // self.tp
        yield _elementwise("rms_norm", self.width, config.rms_norm_eps)
        if config.model_type.startswith("qwen3"):
            yield _elementwise("rms_norm", self.head, config.rms_norm_eps)
        table = partial(rotary_table, config)
        for heads in self.heads, self.key_heads:
            label = f"{heads} heads of {self.head}"
            yield Case("rope", label, (heads, table), ELEMENT * heads * self.head)
        sparse = {has_experts(config, layer) for layer in range(config.num_hidden_layers)}
        if False in sparse:
            yield from self._columns(inner, inner)
            yield _elementwise("swiglu", inner, False)
            yield self._row_parallel(inner)
        if True in sparse:
            yield from self._mixture("swiglu", getattr(config, "norm_topk_prob", True), None)

    def hybrid(self) -> Iterator[Case]:
        config, pattern = self.config, self.config.hybrid_override_pattern
        heads, groups = config.mamba_num_heads // self.tp, config.n_groups // self.tp
        inner, size = heads * config.mamba_head_dim, config.ssm_state_size
        channels = inner + 2 * groups * size
        yield _elementwise("rms_norm", self.width, config.layer_norm_epsilon)
        yield from self._columns(inner + channels + heads)
        yield _elementwise("causal_conv", channels, config.conv_kernel)
        shape = heads, config.mamba_head_dim, groups, size
        label = f"{heads} heads of {config.mamba_head_dim} × {size}"
        yield Case("mamba_scan", label, shape, 100 * inner * size)
        yield _elementwise("gated_rms_norm", inner, groups, config.layer_norm_epsilon)
        yield self._row_parallel(inner)
        widths = {
            hybrid.MLP: config.intermediate_size,
            hybrid.MOE: config.moe_shared_expert_intermediate_size,
        }
        for width in (width // self.tp for kind, width in widths.items() if kind in pattern):
            yield from self._columns(width)
            yield _elementwise("squared_relu", width, False)
            yield self._row_parallel(width)
        if expert_count(config):
            scale = config.routed_scaling_factor
            yield from self._mixture("squared_relu", config.norm_topk_prob, scale)

    def _mixture(self, activation: str, normalize: bool, scale: float | None) -> Iterator[Case]:
        (count, inner), top_k = expert_shape(self.config), self.config.num_experts_per_tok
        width, inner = self.width, inner // self.layout.etp
        dtype = torch.float64 if self.setup.config.precision.router == "fp64" else torch.float32
        choice = {"top_k": top_k, "normalize": normalize, "dtype": dtype}
        label = f"{top_k} of {count}"
        yield Case("route", label, (width, count, choice, scale), 20 * width * count)
        first, local = inner * (2 if activation == "swiglu" else 1), count // self.layout.ep
        for shape in (width, first, local), (inner, width, local):
            label = "{} → {}, {} experts".format(*shape)
            yield Case("grouped_linear", label, shape, 4 * shape[0] * shape[1])
        yield Case(activation, f"{inner}, routed", (inner, True), ELEMENT * inner)
        whole = width, inner, local, min(top_k, local), activation
        work = 4 * top_k * width * (first + inner)
        yield Case("experts", f"{width} → {inner} → {width}", whole, work)
        yield Case("combine", f"{top_k} × {width}", (top_k, width), ELEMENT * top_k * width)

    def _columns(self, *widths: int) -> Iterator[Case]:
        """Linears with one input, which only Transformers runs one by one."""
        for outer in [sum(widths)] if self.fuses else widths:
            shape = self.width, outer
            yield Case("linear", "{} → {}".format(*shape), shape, 2 * self.width * outer)

    def _row_parallel(self, inner: int) -> Case:
        shape = inner, self.width, self.setup.config.row_slices // self.tp
        return Case("row_parallel_linear", f"{inner} → {self.width}", shape, 2 * inner * self.width)


def _elementwise(operator: str, width: int, *settings: Any) -> Case:
    return Case(operator, str(width), (width, *settings), ELEMENT * width)
