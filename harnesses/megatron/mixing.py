"""Feed Megatron's padded, packed and cached batches to a block with a recurrent state."""

from typing import Any

import torch
from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.common.mixer import Mixer
from harnesses.kernels import Kernels, StateBatch
from harnesses.megatron.attention import context_of, packed_offsets
from harnesses.megatron.compat.mamba import cached_states


def mixed(
    kernels: Kernels,
    spec: ModelSpec,
    layer: Mixer,
    module: Any,
    projected: Tensor,
    packing: Any,
    inference_context: Any = None,
) -> Tensor:
    """On [length, batch, width]. The rows of no request reach no state, and leave as zeros."""

    def mix(part: Mixer, whole: Tensor) -> Tensor:
        (length, sequences), states = whole.shape[:2], None
        if inference_context is not None:
            batch, states = cached_states(module, inference_context)
        elif packing is not None:
            batch = StateBatch(packed_offsets(packing))
        else:
            counted = torch.arange(sequences + 1, dtype=torch.int32, device=whole.device)
            batch = StateBatch(counted * length)
        rows = part.mix(kernels, spec, whole.transpose(0, 1).flatten(0, 1), batch, states)
        return rows.view(sequences, length, -1).transpose(0, 1)

    split = context_of(module, len(projected), packing, projected.device)
    return layer.across(split, spec, projected, mix)
