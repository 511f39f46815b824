"""The mixer of a Mamba2 layer."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from certify.core.spec import Mamba2, ModelSpec
from harnesses.common.mixer import Cut, Mixer, States
from harnesses.kernels import Kernels, StateBatch

OPERATORS = ("causal_conv", "mamba_scan", "gated_rms_norm")


@dataclass(frozen=True)
class Mamba(Mixer):
    conv_bias: Tensor | None
    a_log: Tensor
    d: Tensor
    dt_bias: Tensor
    norm_weight: Tensor

    @property
    def width(self) -> int:
        return len(self.norm_weight)

    def block(self, spec: ModelSpec) -> Mamba2:
        whole, heads = spec.blocks(Mamba2)[0], len(self.a_log)
        return replace(whole, heads=heads, groups=whole.groups * heads // whole.heads)

    def mix(
        self,
        kernels: Kernels,
        spec: ModelSpec,
        rows: Tensor,
        batch: StateBatch,
        states: States | None,
    ) -> Tensor:
        heads, inner, channels = len(self.a_log), self.width, len(self.conv_weight)
        groups = self.block(spec).groups
        conv_state, scan_state = states or (None, None)
        gate, stream, dt = rows.split([inner, channels, heads], 1)
        taps = self.conv_weight.flatten(1)
        stream = kernels.causal_conv(stream, taps, self.conv_bias, batch, conv_state)
        x = stream[:, :inner].unflatten(1, (heads, -1))
        b, c = (half.unflatten(1, (groups, -1)) for half in stream[:, inner:].chunk(2, 1))
        y = kernels.mamba_scan(x, dt, b, c, self.a_log, self.d, self.dt_bias, batch, scan_state)
        return kernels.gated_rms_norm(
            y.flatten(1), gate, self.norm_weight, spec.norm_epsilon, groups
        )

    def _part(self, spec: ModelSpec, cut: Cut) -> Self:
        stream = [self.block(spec).projected[name] for name in "xbc"]
        return type(self)(
            cut(self.conv_weight, stream),
            None if self.conv_bias is None else cut(self.conv_bias, stream),
            *(cut(it, [len(it)]) for it in (self.a_log, self.d, self.dt_bias, self.norm_weight)),
        )
