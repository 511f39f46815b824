"""Invariant latent attention. Importing this puts it in every model that vLLM builds later.

vLLM's own expands the latent in prefill, and decodes with weights that it derives after loading.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from certify.core.spec import LatentAttention
from harnesses.common import latent
from harnesses.kernels import Kernels
from harnesses.vllm import compat
from harnesses.vllm.precision import plain
from harnesses.vllm.rotary import Rotary


@MultiHeadLatentAttentionWrapper.register_oot
class InvariantLatent(MultiHeadLatentAttentionWrapper):
    kernels: Kernels
    block: LatentAttention
    rotary: Rotary

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: Any,
        cache_config: Any = None,
        quant_config: Any = None,
        prefix: str = "",
        **_: Any,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.parts = mla_modules  # They are children of this module's parent.
        half = (kv_lora_rank + qk_rope_head_dim) // 2
        self.attn = LatentCache(
            num_heads, half, scale, 1, cache_config=cache_config, prefix=f"{prefix}.attn"
        )

    def install(self, kernels: Kernels, block: LatentAttention, rotary: Rotary) -> None:
        self.kernels, self.block, self.rotary = kernels, block, rotary
        for norm in filter(None, (self.parts.q_a_layernorm, self.parts.kv_a_layernorm)):
            norm.variance_epsilon = block.norm_epsilon

    def forward(self, positions: Tensor, hidden_states: Tensor, _: None = None) -> Tensor:
        kernels, block, parts = self.kernels, self.block, self.parts
        sizes = [block.latent, block.rope_size]
        if block.query_rank:
            projected = parts.fused_qkv_a_proj(hidden_states)[0]
            q, compressed, k_pe = projected.split([block.query_rank, *sizes], 1)
            q = parts.q_b_proj(parts.q_a_layernorm(q))[0]
        else:
            q = parts.q_proj(hidden_states)[0]
            compressed, k_pe = parts.kv_a_proj_with_mqa(hidden_states)[0].split(sizes, 1)
        weight = plain(parts.kv_b_proj.weight)
        operands = q.unflatten(1, (-1, block.head_size)), parts.kv_a_layernorm(compressed), k_pe
        q, k = latent.absorb(kernels, block, weight, *operands, positions, self.rotary.table)
        attended = self.attn(q, k, latent.values(block, k))
        return parts.o_proj(latent.expand(kernels, block, weight, attended).flatten(1))[0]


class LatentCache(Attention):
    """To vLLM, one head of half the width: its key and value lie side by side, and are our key."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = q.new_empty((*q.shape[:2], v.shape[2]))
        _attend(q, k, output, self)
        return output


@eager_break_during_capture
def _attend(q: Tensor, k: Tensor, output: Tensor, layer: LatentCache) -> None:
    batch, cache, slots = compat.attention_context(layer)
    if batch is None:  # vLLM is measuring memory, and has no cache yet.
        output.zero_()
        return
    layer.impl.do_kv_cache_update(layer, *k.chunk(2, -1), cache, slots)
    keys = cache.transpose(1, 2)
    layer.impl.attend(output, q, keys, keys[..., : output.shape[2]], batch, layer.impl.scale)
