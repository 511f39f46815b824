"""The mixer of a gated delta rule layer."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from certify.core.spec import DeltaRule, ModelSpec
from harnesses.common.mixer import Cut, Mixer, States
from harnesses.kernels import Kernels, StateBatch

OPERATORS = ("causal_conv", "delta_rule", "gated_rms_norm")


@dataclass(frozen=True)
class Delta(Mixer):
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor  # All heads share it, so a rank computes only a part of its gradient.

    @property
    def width(self) -> int:
        return len(self.a_log) * len(self.norm_weight)

    def block(self, spec: ModelSpec) -> DeltaRule:
        whole, heads = spec.blocks(DeltaRule)[0], len(self.a_log)
        key_heads = whole.key_heads * heads // whole.value_heads
        return replace(whole, key_heads=key_heads, value_heads=heads)

    def mix(
        self,
        kernels: Kernels,
        spec: ModelSpec,
        rows: Tensor,
        batch: StateBatch,
        states: States | None,
    ) -> Tensor:
        block, heads = self.block(spec), len(self.a_log)
        conv_state, scan_state = states or (None, None)
        stream, gate, b, a = rows.split([len(self.conv_weight), self.width, heads, heads], 1)
        stream = kernels.causal_conv(stream, self.conv_weight.flatten(1), None, batch, conv_state)
        q, k, v = stream.split([block.projected[name] for name in "qkv"], 1)
        q, k = (it.unflatten(1, (block.key_heads, -1)) for it in (q, k))
        v = v.unflatten(1, (heads, -1))
        y = kernels.delta_rule(q, k, v, a, b, self.a_log, self.dt_bias, batch, scan_state)
        weight = self.norm_weight.repeat(heads)
        return kernels.gated_rms_norm(
            y.flatten(1), gate, weight, spec.norm_epsilon, heads, gate_after=True
        )

    def _part(self, spec: ModelSpec, cut: Cut) -> Self:
        widths = self.block(spec).projected
        taps = cut(self.conv_weight, [widths[name] for name in "qkv"])
        a_log, dt_bias = (cut(it, [len(it)]) for it in (self.a_log, self.dt_bias))
        return type(self)(taps, a_log, dt_bias, self.norm_weight)
