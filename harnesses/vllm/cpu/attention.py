"""PyTorch's own attention over the paged cache: what `stock` runs on a CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from certify.protocol import UsageError
from harnesses.kernels import AttentionBatch
from harnesses.vllm.attention import InvariantBackend, PagedAttention


def torch_attention(
    output: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    assert batch.block_table is not None
    attend: Any = partial(scaled_dot_product_attention, enable_gqa=True)
    if cap or sinks is not None:
        attend = partial(_by_scores, cap=cap, sinks=sinks)
    output.zero_()
    offsets = batch.query_offsets.tolist()
    for index, length in enumerate(batch.key_lengths.tolist()):
        rows = slice(offsets[index], offsets[index + 1])
        pages = batch.block_table[index, : -(-length // k.shape[1])]
        operands = q[rows], k[pages].flatten(0, 1)[:length], v[pages].flatten(0, 1)[:length]
        queries, keys, values = (x.transpose(0, 1)[None] for x in operands)
        count = rows.stop - rows.start
        visible = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        if window is not None:
            visible = visible.triu(length - count - window + 1)
        output[rows] = attend(queries, keys, values, visible, scale=scale)[0].transpose(0, 1)
    return output


def _by_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """In float32, with soft-capped scores or a sink for each head, which SDPA lacks."""
    k, v = (it.float().repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (k, v))
    scores = q.float() @ k.mT * scale
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return (scores - total).exp() @ v


class TorchAttention(PagedAttention):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        super().__init__(
            num_heads, head_size, scale, num_kv_heads, None, sliding_window, sinks=sinks
        )
        lacking = {
            "ALiBi": alibi_slopes is not None,
            f"{attn_type} attention": attn_type != "decoder",
            "keys shared between layers": kv_sharing_target_layer_name,
            **{key: value is not None for key, value in others.items()},
        }
        for what in filter(lacking.get, lacking):
            raise UsageError(f"certify's CPU platform for vLLM has no {what}. Use a GPU.")
        self.attend = partial(torch_attention, cap=logits_soft_cap)


class TorchBackend(InvariantBackend):
    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return TorchAttention
