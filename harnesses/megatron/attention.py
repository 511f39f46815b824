"""Feed Megatron's padded, packed and paged batches to the attention kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from certify.protocol import UsageError
from harnesses.common.context import Context, zigzag
from harnesses.common.forwards import Invariant
from harnesses.kernels import AttentionBatch, Kernels
from harnesses.kernels.attention import options
from harnesses.megatron.compat import layers, require
from harnesses.megatron.reuse import reused


def use_attention(module: Any, kernels: Kernels) -> None:
    """Put the kernel where a self-attention layer calls FlashAttention or its core attention."""
    require(module, "flash_decode_and_prefill")
    module.core_attention.forward = Invariant(_uncached, kernels, module)
    module.flash_decode_and_prefill = Invariant(_paged, kernels, module)


def context_of(module: Any, length: int, packing: Any, device: torch.device) -> Context | None:
    """For a layer that got `length` rows of each sequence, or of its packed ones."""
    if getattr(packing, "local_cp_size", None):
        raise UsageError("The invariant stack does not cover local_cp_size. Use a fixed CP size.")
    if (group := module.pg_collection.cp).size() == 1:
        return None
    whole = length * group.size()
    offsets = (0, whole) if packing is None else tuple(packed_offsets(packing).tolist())
    if offsets[-1] != whole:
        raise UsageError(
            f"cu_seqlens ends at {offsets[-1]}, but the {group.size()} context-parallel ranks hold "
            f"{whole} tokens. Give the offsets of whole sequences, with all padding."
        )
    return zigzag(group, offsets, device)


def check_mask(mask: Tensor | None, cp: Any) -> None:
    """The kernel reads no mask, so refuse one that hides an earlier token from a real one."""
    if mask is None:
        return
    if mask.dim() == 2:  # As in Transformers: [batch, length], and true at real tokens.
        mask = (mask == 0)[:, None, :]
    keys = queries = torch.arange(mask.shape[-1], device=mask.device)
    if 1 < mask.shape[-2] < len(keys):
        queries = zigzag(cp, (0, len(keys)), mask.device).own(keys)
    hidden = mask.bool().expand(*mask.shape[:-2], len(queries), -1)
    real = ~hidden[..., torch.arange(len(queries)), queries]
    if ((hidden & (keys <= queries[:, None])).any(-1) & real).any():
        raise UsageError(
            "attention_mask hides earlier tokens, as left padding does, but invariant attention "
            "is plainly causal. Pad on the right, or pack with packed_seq_params."
        )


def check_bias(bias: Tensor | None) -> None:
    if bias is not None:
        raise UsageError("Invariant attention does not cover attention_bias. Leave it out.")


def positions_of(
    split: Context | None, packing: Any, length: int, batch: int, device: torch.device
) -> Tensor:
    """Of this rank's rows [length, batch] in their sequences, flattened."""
    packed = None if packing is None else packed_offsets(packing)
    if split is None:
        return _positions(length, batch, packed, device)
    whole = _positions(length * split.group.size(), batch, packed, device)
    return split.own(whole.view(-1, batch)).flatten()


def self_attention(
    kernels: Kernels,
    table: Tensor | None,
    module: Any,
    hidden: Tensor,
    attention_mask: Tensor | None = None,
    inference_context: Any = None,
    packed_seq_params: Any = None,
    attention_bias: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """The layer's forward pass with our RoPE, on [length, batch, hidden]. It is always causal."""
    check_bias(attention_bias)
    context, gated = inference_context, module.config.attention_output_gate
    q, k, v, *gate = module.get_query_key_value_tensors(hidden, output_gate=gated)
    length, batch = q.shape[:2]
    if context is not None:
        positions = context.current_input_and_position_ids()[1][0]
    else:
        split = context_of(module, length, packed_seq_params, q.device)
        positions = positions_of(split, packed_seq_params, length, batch, q.device)
    if table is not None:
        q, k = (kernels.rope(it.flatten(0, 1), positions, table).view(it.shape) for it in (q, k))
    if context is None:
        output = module.core_attention(q, k, v, None, packed_seq_params=packed_seq_params)
    else:
        layers.announce_use(module.core_attention)
        keys, values, pages = layers.cached(module, context, q, k, v)
        offsets, most = context.cu_query_lengths()
        lengths = context.cu_kv_lengths()[1]
        output = _paged(kernels, module, q, keys, values, most, 0, offsets, None, lengths, pages)
    if gated:
        output = kernels.sigmoid_gate(*(it.reshape(length * batch, -1) for it in (output, *gate)))
    return module.linear_proj(output.reshape(length, batch, -1))


def _uncached(
    kernels: Kernels,
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    packed_seq_params: Any = None,
    **unused: Any,
) -> Tensor:
    split = context_of(module, len(q), packed_seq_params, q.device)
    return over_sequences(_kernel(kernels, module, q, split), split, packed_seq_params, q, k, v)


def over_sequences(
    attend: Callable[..., Tensor], split: Context | None, packing: Any, q: Tensor, *keys: Tensor
) -> Tensor:
    """Call `attend(q, *keys, batch)` on whole sequences. The result is [length, batch, width]."""
    if split is None:
        return _whole(attend, packing, q, *keys)
    by_head = [it.reshape(len(it), -1, *it.shape[-2:]).transpose(1, 2) for it in (q, *keys)]
    whole = _whole(
        attend, packing, *(it.transpose(1, 2) for it in split.attention_inputs(*by_head))
    )
    return split.to_rows(whole.mT, split.parts(q.shape[-2])).mT.contiguous()


def _kernel(
    kernels: Kernels, module: Any, q: Tensor, split: Context | None = None
) -> Callable[..., Tensor]:
    """With this layer's scale, window and sinks."""
    scale, sinks = layers.softmax_scale(module, q), layers.sinks(module)
    keywords = options(layers.window(module), split.own_heads(sinks) if split else sinks)
    return lambda *operands: kernels.attention(*operands, scale, **keywords)


def _whole(attend: Callable[..., Tensor], packing: Any, q: Tensor, *keys: Tensor) -> Tensor:
    if packing is not None:
        batch = _sequences(packed_offsets(packing), len(q))
        rows = (it.flatten(0, -3) for it in (q, *keys))
        return attend(*rows, batch).view(len(q), 1, -1)
    length, sequences = q.shape[:2]
    batch = _sequences(_even_offsets(sequences, length, q.device), length)
    rows = (it.transpose(0, 1).flatten(0, 1) for it in (q, *keys))
    output = attend(*rows, batch)
    return output.view(sequences, length, -1).transpose(0, 1).contiguous()


def _paged(
    kernels: Kernels,
    module: Any,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    max_queries: int,
    max_keys: int,
    query_offsets: Tensor,
    key_offsets: Tensor | None,
    key_lengths: Tensor,
    pages: Tensor,
    *unused: Any,
    **also_unused: Any,
) -> Tensor:
    batch = AttentionBatch(query_offsets, key_lengths, int(max_queries), block_table=pages)
    return _kernel(kernels, module, q)(q[:, 0], keys, values, batch)[:, None]


def packed_offsets(packing: Any) -> Tensor:
    """Padding after a sequence counts as more of it: causal attention keeps it harmless."""
    padded = packing.cu_seqlens_q_padded
    return (packing.cu_seqlens_q if padded is None else padded).int()


@reused
def _positions(length: int, batch: int, packed: Tensor | None, device: torch.device) -> Tensor:
    positions = torch.arange(length * batch, device=device) // batch
    if packed is not None:
        positions -= packed[torch.searchsorted(packed, positions, right=True) - 1]
    return positions


@reused
def _even_offsets(sequences: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(sequences + 1, dtype=torch.int32, device=device) * length


@reused
def _sequences(offsets: Tensor, longest: int) -> AttentionBatch:
    return AttentionBatch(offsets, offsets.diff(), longest, key_offsets=offsets)
