"""The GRPO loss, and Adam for engines that bring no optimizer."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from certify.protocol import Completion


def clipped_loss(
    logprobs: torch.Tensor, old: Sequence[Completion], advantages: Sequence[float], clip: float
) -> torch.Tensor:
    """The sum over tokens. `logprobs` holds the processed ones of `old`'s tokens, end to end."""
    before = logprobs.new_tensor(np.concatenate([completion.processed for completion in old]))
    lengths = [len(completion.tokens) for completion in old]
    advantage = logprobs.new_tensor(np.repeat(advantages, lengths))
    # A token that truncation removes on this side has no gradient. The comparison reports it.
    kept = logprobs.isfinite() & before.isfinite()
    ratio, advantage = (logprobs[kept] - before[kept]).exp(), advantage[kept]
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).sum()


class MasterAdam:
    """Adam on float32 copies, since an update is far smaller than one BF16 step."""

    def __init__(self, parameters: Iterable[torch.nn.Parameter], learning_rate: float) -> None:
        self.masters = {
            it: it.detach().to(torch.float32, copy=True) for it in parameters if it.requires_grad
        }
        self.adam = torch.optim.Adam(self.masters.values(), lr=learning_rate, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        for parameter, master in self.masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None
        self.adam.step()
        self.adam.zero_grad()
        for parameter, master in self.masters.items():
            parameter.copy_(master)
