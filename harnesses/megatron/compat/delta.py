"""Megatron's gated delta rule layer without `fla`."""

from inspect import getmodule
from typing import Any

import torch
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, torch_chunk_gated_delta_rule
from megatron.core.ssm.gated_delta_net import GatedDeltaNetSubmodules as Submodules
from megatron.core.transformer import TransformerConfig

from harnesses.megatron.compat import patched

__all__ = ["VARIANT", "GatedDeltaNet", "OutNorm", "Submodules", "WithoutKernels"]
VARIANT = "gdn" if hasattr(TransformerConfig, "gdn_kernel_backend") else "gated_delta_net"


class WithoutKernels(GatedDeltaNet):
    """The same parameters, for a forward pass that calls none of `fla`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with (
            patched(getmodule(GatedDeltaNet.__init__), "HAVE_FLA", True),
            patched(
                getmodule(GatedDeltaNet), "chunk_gated_delta_rule", torch_chunk_gated_delta_rule
            ),
        ):
            super().__init__(*args, **kwargs)


class OutNorm(torch.nn.RMSNorm):
    """Never zero-centred: a BF16 weight less 1 would lose bits."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
