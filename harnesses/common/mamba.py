"""What lies between the two projections of a Mamba2 layer, the same for every engine."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certify.core.spec import Mamba2, ModelSpec
from harnesses.common.context import Context
from harnesses.kernels import Kernels, StateBatch

OPERATORS = ("causal_conv", "mamba_scan", "gated_rms_norm")
# The convolution's last inputs [slots, channels, kept], and the scan's float32 [slots, H, P, N].
States = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Mamba:
    """One rank's parameters of a layer. Tensor parallelism gives it whole groups of heads."""

    conv_weight: Tensor
    conv_bias: Tensor | None
    a_log: Tensor
    d: Tensor
    dt_bias: Tensor
    norm_weight: Tensor

    def mix(
        self,
        kernels: Kernels,
        spec: ModelSpec,
        rows: Tensor,
        batch: StateBatch,
        states: States | None,
    ) -> Tensor:
        """From the input projection's `rows`, each [gate, x, b, c, dt], to the output's input."""
        heads, inner, channels = len(self.a_log), len(self.norm_weight), len(self.conv_weight)
        groups = self._groups(spec)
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

    def across(
        self,
        context: Context | None,
        spec: ModelSpec,
        projected: Tensor,
        mix: Callable[["Mamba", Tensor], Tensor],
    ) -> Tensor:
        """Call `mix` on whole sequences [length, batch, width], of this rank's heads."""
        if context is None:
            return mix(self, projected)
        parts = context.parts(self._groups(spec))
        inner, part = len(self.norm_weight), context.group.rank() % parts
        stream = [inner, *[(len(self.conv_weight) - inner) // 2] * 2]

        def cut(x: Tensor, sections: list[int]) -> Tensor:
            return torch.cat([it.unflatten(0, (parts, -1)) for it in x.split(sections)], 1)

        mine = Mamba(
            cut(self.conv_weight, stream)[part],
            None if self.conv_bias is None else cut(self.conv_bias, stream)[part],
            *(it.chunk(parts)[part] for it in (self.a_log, self.d, self.dt_bias, self.norm_weight)),
        )
        columns = cut(projected.permute(2, 0, 1), [inner, *stream, len(self.a_log)]).flatten(0, 1)
        whole = context.to_heads(columns.transpose(0, 1), parts).mT.contiguous()
        return context.to_rows(mix(mine, whole).mT, parts).mT.contiguous()

    def _groups(self, spec: ModelSpec) -> int:
        whole = spec.blocks(Mamba2)[0]
        return whole.groups * len(self.a_log) // whole.heads


def most_requests(suite: str) -> int:
    """The suite's largest batch. An engine reserves Mamba states for that many, and no more."""
    return 64 if suite == "quick" else 320


def state_bytes(block: Mamba2, ranks: int) -> int:
    """The most that one rank keeps for one request in one layer."""
    inner = block.heads * block.head_size
    channels = inner + 2 * block.groups * block.state_size
    return 4 * (inner * block.state_size + channels * block.taps) // ranks
