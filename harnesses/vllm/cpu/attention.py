"""PyTorch's own attention over the paged cache: what `stock` runs on a CPU."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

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
) -> Tensor:
    assert batch.block_table is not None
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
        output[rows] = scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
    return output


class TorchAttention(PagedAttention):
    attend = staticmethod(torch_attention)


class TorchBackend(InvariantBackend):
    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return TorchAttention
