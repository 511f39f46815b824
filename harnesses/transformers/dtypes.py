"""Compute in the dtype that a job asks for, whatever its weights and hidden states arrive in."""

from typing import Any

import torch
from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.common.forwards import autocast_dtype
from harnesses.transformers import compat
from harnesses.transformers.coverage import unwrap


def cast(weight: Any) -> Any:
    """Under autocast, a weight is rounded as it is in an engine that generates in that dtype."""
    if weight is None or (dtype := autocast_dtype(weight)) is None:
        return weight
    return weight.to(dtype)


def follow_dtypes(model: Any, spec: ModelSpec) -> None:
    """Keep the residual stream in the dtype that the layers compute in."""
    base = compat.decoder(model)
    model.get_input_embeddings().register_forward_hook(_cast_embeddings)
    for module in *base.layers, getattr(base, spec.names.final_norm):
        unwrap(module).register_forward_pre_hook(_narrow)


def _cast_embeddings(module: Any, args: tuple, rows: Tensor) -> Tensor:
    return cast(rows)


def _narrow(module: Any, args: tuple) -> tuple | None:
    """FSDP2's `output_dtype` widens what a layer returns. Rounding it back loses nothing."""
    if not args or args[0].dtype != torch.float32:
        return None
    norm = getattr(module, "input_layernorm", getattr(module, "norm", module))
    return args[0].to(autocast_dtype(args[0]) or norm.weight.dtype), *args[1:]
