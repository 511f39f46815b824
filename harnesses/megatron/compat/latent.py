"""Megatron's latent attention and latent experts, where it would not build them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from harnesses.megatron.compat import patched


class WithoutQueryLatent(MLASelfAttention):
    """Newer releases would put a norm into `linear_q_proj`, since the keys' latent has one."""

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        return vars(submodules)


@contextmanager
def local_projections() -> Iterator[None]:
    """A MoE layer takes the projections of its latent from Transformer Engine, or asserts."""
    with patched(moe_layer, "HAVE_TE", True), patched(moe_layer, "TELinear", WholeLinear):
        yield


class WholeLinear(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int, *, config: Any, **_: Any) -> None:
        super().__init__()
        weight: Any = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        weight.sequence_parallel = config.sequence_parallel
        self.weight, self.bias = weight, None
