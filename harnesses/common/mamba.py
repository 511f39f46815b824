"""What lies between the two projections of a Mamba2 layer, the same for every engine."""

from dataclasses import dataclass

from torch import Tensor

from certify.core.spec import Mamba2, ModelSpec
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
        whole = spec.mamba
        assert whole is not None
        groups = whole.groups * heads // whole.heads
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


def most_requests(suite: str) -> int:
    """The suite's largest batch. An engine reserves Mamba states for that many, and no more."""
    return 64 if suite == "quick" else 320


def state_bytes(block: Mamba2, ranks: int) -> int:
    """The most that one rank keeps for one request in one layer."""
    inner = block.heads * block.head_size
    channels = inner + 2 * block.groups * block.state_size
    return 4 * (inner * block.state_size + channels * block.taps) // ranks
