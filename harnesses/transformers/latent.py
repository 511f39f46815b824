"""The invariant forward pass of multi-head latent attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import LatentAttention
from harnesses.common import latent
from harnesses.kernels import Kernels
from harnesses.kernels.collectives import shared
from harnesses.transformers import compat
from harnesses.transformers.attention import Unpadding, attend, check_causal
from harnesses.transformers.linears import own_rows, tp_group


@dataclass
class Latent:
    kernels: Kernels
    block: LatentAttention

    def forward(
        self,
        module: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: None = None,
        *,
        unpadding: Unpadding,
        **inputs: Any,
    ) -> tuple[Tensor, None]:
        check_causal(module.attention_dropout * module.training, inputs.get("is_causal"))
        x, rotation = hidden_states, position_embeddings[0]
        kernels, block = self.kernels, self.block
        weight, widths = own_rows(module.kv_b_proj), [module.kv_lora_rank, module.qk_rope_head_dim]
        q, normed, k_pe = (it.flatten(0, 1) for it in _project(module, x, widths))
        turn = rotation.positions, rotation.table
        absorbed = latent.absorb(kernels, block, weight, q, normed, k_pe, *turn)
        query, key = (it.unflatten(0, x.shape[:2]).transpose(1, 2) for it in absorbed)
        if (cache := compat.cache_of(inputs)) is not None:
            # As newer releases do, it keeps the latents as keys, and the rotated parts as values.
            key = torch.cat(cache.update(*key.split(widths, -1), module.layer_idx), -1)

        def kernel(q: Tensor, k: Tensor) -> Tensor:
            return kernels.attention(q, k, latent.values(block, k), unpadding.batch, block.scale)

        attended = attend(unpadding, kernel, query, key).flatten(0, 1)
        expanded = latent.expand(kernels, block, weight, attended)
        return module.o_proj(expanded.flatten(1).unflatten(0, x.shape[:2])), None


def _project(module: Any, x: Tensor, widths: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's heads of the queries, the normed latent, and the keys' part that is rotated."""
    if module.q_lora_rank is None:
        query = module.q_proj(x)
    else:
        query = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
    compressed, k_pe = module.kv_a_proj_with_mqa(x).split(widths, -1)
    normed = module.kv_a_layernorm(compressed)
    group = tp_group(module.kv_b_proj)
    if query.shape[-1] * (group.size() if group else 1) != module.num_heads * module.qk_head_dim:
        raise ValueError(
            "Latent attention's queries and kv_b_proj have different heads on this rank. Give "
            "both ColwiseParallel, or neither."
        )
    if group:
        normed, k_pe = shared(normed, group), shared(k_pe, group)
    return query.unflatten(-1, (-1, module.qk_head_dim)), normed, k_pe
