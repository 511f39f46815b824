"""The invariant forward pass of attention whose result is gated."""

from typing import Any

from torch import Tensor

from harnesses.transformers import compat
from harnesses.transformers.attention import Unpadding, invariant_attention


def gated_attention(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Any,
    attention_mask: None = None,
    *,
    unpadding: Unpadding,
    **inputs: Any,
) -> tuple[Tensor, None]:
    """Each head's gate follows its query in the result of `q_proj`."""
    x, size, (rotate, _) = hidden_states, module.head_dim, position_embeddings
    query, gate = module.q_proj(x).unflatten(-1, (-1, 2, size)).unbind(-2)
    query = module.q_norm(query).transpose(1, 2)
    key = module.k_norm(module.k_proj(x).unflatten(-1, (-1, size))).transpose(1, 2)
    value = module.v_proj(x).unflatten(-1, (-1, size)).transpose(1, 2)
    query, key = rotate(query), rotate(key)
    if (cache := compat.cache_of(inputs)) is not None:
        key, value = cache.update(key, value, module.layer_idx)
    inputs |= {"scaling": module.scaling, "dropout": module.attention_dropout * module.training}
    attended, _ = invariant_attention(
        module, query, key, value, None, unpadding=unpadding, **inputs
    )
    rows = (it.flatten(2).flatten(0, 1) for it in (attended, gate))
    return module.o_proj(unpadding.kernels.sigmoid_gate(*rows).unflatten(0, x.shape[:2])), None
