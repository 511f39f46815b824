"""Feed Transformers' padded or packed batches to the variable-length attention kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from harnesses.common.context import Context
from harnesses.kernels import AttentionBatch, Kernels
from harnesses.kernels.attention import options
from harnesses.kernels.collectives import gathered, shared
from harnesses.transformers import compat
from harnesses.transformers.dtypes import cast
from harnesses.transformers.linears import tp_group

Places = tuple[torch.Tensor, ...]  # Row and column indices into [batch, length].
PACKING = "cu_seq_lens_q", "seq_idx"


@dataclass(frozen=True)
class Unpadding:
    """Where one forward pass's real tokens are. Every layer shares it."""

    kernels: Kernels
    queries: Places
    keys: Places
    key_columns: int
    batch: AttentionBatch
    context: Context | None  # With one, the rest is of the whole batch, over all of its ranks.


def describe_batch(
    kernels: Kernels, context: Context | None, model: Any, args: tuple, kwargs: dict[str, Any]
) -> Any:
    """A hook on the base model, which adds `unpadding` to its arguments."""
    inputs = compat.by_name(model, args, kwargs)
    if hasattr(model, "language_model") and compat.has_images(inputs):
        raise ValueError("invariant attention covers text alone: pass no image or video")
    if (positions := inputs.get("position_ids")) is not None and positions.dim() == 3:
        if (positions != positions[0]).any():
            raise ValueError("invariant attention covers text alone: M-RoPE's positions differ")
        inputs["position_ids"] = positions[0]
    inputs["unpadding"] = unpadding = _find_tokens(kernels, inputs, context)
    if positions is None and inputs.get("attention_mask") is not None:
        inputs["position_ids"] = _positions_of(inputs["attention_mask"], unpadding)
    return (), inputs


def _find_tokens(kernels: Kernels, inputs: dict[str, Any], context: Context | None) -> Unpadding:
    """Read the layout from the keyword arguments of the base model's forward pass."""
    given = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
    rows, new = given.shape[:2]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    cache = compat.cache_of(inputs)
    if context:
        mask, positions = _whole_batch(context, (rows, new), mask, positions, cache)
        new *= context.group.size()
    cached = int(cache.get_seq_length()) if cache is not None else 0
    may_be_packed = mask is None and positions is not None and not cached
    if not may_be_packed and any(inputs.get(it) is not None for it in PACKING):
        raise ValueError(
            f"invariant attention reads neither {' nor '.join(PACKING)}: to pack sequences, pass "
            "position_ids that restart at each, and no attention_mask"
        )
    if mask is None:
        mask = torch.ones(rows, cached + new, device=given.device)
    if not torch.is_tensor(mask) or mask.shape != (rows, cached + new):
        raise ValueError(f"invariant attention needs a mask of shape {[rows, cached + new]}")
    mask = mask.bool()

    if may_be_packed:
        assert positions is not None
        # As in Transformers, a sequence starts wherever the positions stop counting up.
        starts = pad(positions.expand(rows, new).diff() != 1, (1, 0), value=True)
        key_lengths = query_lengths = torch.bincount(starts.flatten().cumsum(0) - 1)
    else:
        key_lengths, query_lengths = mask.sum(1), mask[:, cached:].sum(1)
    batch = AttentionBatch(
        query_offsets=pad(query_lengths.cumsum(0), (1, 0)).int(),
        key_lengths=key_lengths.int(),
        max_queries=new,
        key_offsets=pad(key_lengths.cumsum(0), (1, 0)).int(),
    )
    queries, keys = mask[:, cached:].nonzero(as_tuple=True), mask.nonzero(as_tuple=True)
    return Unpadding(kernels, queries, keys, cached + new, batch, context)


def _whole_batch(
    context: Context, shape: tuple[int, int], mask: Any, positions: Any, cache: Any
) -> tuple[Any, torch.Tensor]:
    if positions is None or cache is not None or getattr(mask, "shape", shape) != shape:
        raise ValueError(
            "Under context parallelism, pass this rank's columns of position_ids and of any "
            "attention_mask, and use_cache=False."
        )
    mask = None if mask is None else gathered(mask.long(), context.group, 1)
    positions = gathered(positions.expand(shape), context.group, 1)
    real = positions.flatten() if mask is None else positions[mask.bool()]
    if ((real.diff(prepend=real.new_full((1,), -1)) != 1) & (real != 0)).any():
        raise ValueError(
            "The ranks' position_ids do not join into sequences that count from 0. Give each "
            "context-parallel rank one run of the columns, in rank order."
        )
    return mask, positions


def _positions_of(mask: torch.Tensor, unpadding: Unpadding) -> torch.Tensor:
    """Count the new tokens' positions over real tokens, where Transformers counts columns."""
    return (mask.bool().cumsum(1) - 1).clamp(min=0)[:, -unpadding.batch.max_queries :]


def invariant_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    unpadding: Unpadding,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    s_aux: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Take [batch, heads, length, size], and return [batch, length, heads, size]."""
    check_causal(dropout, is_causal)
    sinks = None if s_aux is None else _own_sinks(module, cast(s_aux), unpadding.context)

    def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        rest = options(sliding_window, sinks)
        return unpadding.kernels.attention(q, k, v, unpadding.batch, scaling, **rest)

    return attend(unpadding, kernel, query, key, value, window=sliding_window), None


def check_causal(dropout: float, is_causal: bool | None) -> None:
    if dropout or is_causal is False:
        raise ValueError("invariant attention is causal, and has no dropout")


def _own_sinks(module: Any, sinks: torch.Tensor, context: Context | None) -> Any:
    """Every rank holds all of them."""
    if group := tp_group(module.q_proj):
        sinks = shared(sinks, group).chunk(group.size())[group.rank()]
    return context.own_heads(sinks) if context else sinks


def attend(
    unpadding: Unpadding,
    kernel: Callable[..., torch.Tensor],
    query: torch.Tensor,
    *cached: torch.Tensor,
    window: int | None = None,
) -> torch.Tensor:
    """Call `kernel` on the real tokens. Arguments have heads first, and the result has not."""
    if not (context := unpadding.context):
        return _attend(unpadding, kernel, window, query, *cached)
    shares = context.attention_inputs(*(it.transpose(0, 2) for it in (query, *cached)))
    attended = _attend(unpadding, kernel, window, *(it.transpose(0, 2) for it in shares))
    attended = attended.permute(1, 2, 0, 3)
    return context.to_rows(attended, context.parts(query.shape[1])).permute(2, 0, 1, 3)


def _attend(
    unpadding: Unpadding,
    kernel: Callable[..., torch.Tensor],
    window: int | None,
    query: torch.Tensor,
    *cached: torch.Tensor,
) -> torch.Tensor:
    if window and (dropped := unpadding.key_columns - cached[0].shape[2]) > 0:
        # A sliding cache keeps only its last columns, and the kernel counts from the first key.
        _check_dropped(unpadding, dropped, window)
        cached = tuple(pad(it, (0, 0, dropped, 0)) for it in cached)
    if cached[0].shape[2] != unpadding.key_columns:
        raise ValueError("invariant attention needs a cache that grows, such as DynamicCache")
    queries = unpadding.queries
    attended = kernel(*_gather(queries, query), *_gather(unpadding.keys, *cached))
    rows, _, length, _ = query.shape
    if len(attended) < rows * length:
        output = attended.new_zeros(rows * length, *attended.shape[1:])
        attended = output.index_copy(0, queries[0] * length + queries[1], attended)
    return attended.unflatten(0, (rows, length))


def _check_dropped(unpadding: Unpadding, dropped: int, window: int) -> None:
    """The cache counts columns, so padding between tokens pushes out keys that are still seen."""
    (rows, columns), batch = unpadding.keys, unpadding.batch
    gone = torch.bincount(rows[columns < dropped], minlength=len(batch.key_lengths))
    queries = batch.query_offsets.diff()
    unseen = (batch.key_lengths - queries - window + 1).clamp(min=0)
    if ((gone > unseen) & (queries > 0)).any():
        raise ValueError(
            f"The sliding cache has dropped keys within the window of {window}, because a row has "
            "padding after its first token. Pad only on the left, or pass DynamicCache()."
        )


def _gather(places: Places, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """The real tokens of each, as [tokens, heads, size].

    Selecting whole vectors is several times faster on a CPU than indexing by rows and columns.
    """
    rows, heads, length, size = tensors[0].shape
    if len(places[0]) == rows * length:
        return [tensor.transpose(1, 2).contiguous().flatten(0, 1) for tensor in tensors]
    firsts = places[0] * (heads * length) + places[1]
    index = firsts[:, None] + torch.arange(0, heads * length, length, device=firsts.device)
    return [
        tensor.reshape(-1, size).index_select(0, index.flatten()).view(-1, heads, size)
        for tensor in tensors
    ]
