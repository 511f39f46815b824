"""Multi-head latent attention (MLA) in its absorbed form, the same for every engine.

Expanding the latent into each head's keys and values rounds differently, so prefill and training
do not do that either. The keys' half of `kv_b_proj` goes into the queries, all heads attend to one
cached head, and the values' half is applied to the result:

    queries, keys = absorb(kernels, block, weight, q, latent, k_pe, positions, table)
    attended = kernels.attention(queries, keys, values(block, keys), batch, block.scale)
    result = expand(kernels, block, weight, attended)

`weight` is this rank's `kv_b_proj.weight`. Each call reads it, so a refit leaves nothing stale.
"""

import torch
from torch import Tensor

from certify.core.spec import LatentAttention
from certify.protocol import UsageError
from harnesses.kernels import Kernels
from harnesses.kernels.dispatch import check
from harnesses.kernels.mxfp8_linear import mxfp8_of


def absorb(
    kernels: Kernels,
    block: LatentAttention,
    weight: Tensor,
    q: Tensor,
    latent: Tensor,
    k_pe: Tensor,
    positions: Tensor,
    table: Tensor,
) -> tuple[Tensor, Tensor]:
    """Queries [tokens, heads, latent + rope], and the keys [tokens, 1, latent + rope] to cache.

    `q[tokens, heads, nope + rope]` and `k_pe[tokens, rope]` are not yet rotated, and
    `latent[tokens, latent]` is normed. An absorbed query is rounded once, like any `linear`.
    """
    assert block.rope is not None
    of_keys, _ = _halves(block, weight, q.shape[1])
    q_nope, q_pe = q.split([block.nope_size, block.rope_size], -1)
    parts = [q_pe, k_pe[:, None]]
    if block.rope.interleaved:
        parts = [it.unflatten(-1, (-1, 2)).mT.flatten(-2) for it in parts]
    q_pe, k_pe = (kernels.rope(it, positions, table) for it in parts)
    absorbed = _by_head(kernels, q_nope, of_keys.mT)
    return torch.cat([absorbed, q_pe], -1), torch.cat([latent[:, None], k_pe], -1)


def values(block: LatentAttention, keys: Tensor) -> Tensor:
    """A view of packed or paged keys. Given one, the GPU kernel reads each key only once."""
    return keys[..., : block.latent]


def expand(kernels: Kernels, block: LatentAttention, weight: Tensor, attended: Tensor) -> Tensor:
    """From attention's result [tokens, heads, latent] to [tokens, heads, value]."""
    _, of_values = _halves(block, weight, attended.shape[1])
    return _by_head(kernels, attended, of_values).contiguous()


def _halves(block: LatentAttention, weight: Tensor, heads: int) -> list[Tensor]:
    """[heads, nope, latent] and [heads, value, latent]."""
    if mxfp8_of(weight):
        raise UsageError("Latent attention does not cover an MXFP8 kv_b_proj. Keep it in BF16.")
    sizes = [block.nope_size, block.value_size]
    check("latent attention: kv_b_proj.weight", weight, (heads * sum(sizes), block.latent))
    return list(weight.unflatten(0, (heads, -1)).split(sizes, 1))


def _by_head(kernels: Kernels, x: Tensor, weight: Tensor) -> Tensor:
    """`x[tokens, heads, K]` by each head's own `weight[heads, N, K]`, with heads as the experts."""
    tokens, heads, _ = x.shape
    offsets = torch.arange(heads + 1, dtype=torch.int32, device=x.device) * tokens
    if torch.is_grad_enabled():  # Otherwise a GPU's backward pass would loop over the heads.
        weight = weight.contiguous()
    rows = kernels.grouped_linear(x.transpose(0, 1).flatten(0, 1), weight, offsets)
    return rows.unflatten(0, (heads, tokens)).transpose(0, 1)
