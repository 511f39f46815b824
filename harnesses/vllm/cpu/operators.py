"""The operators of vLLM's compiled CPU library that its model runner needs, in PyTorch.

A batch's request i has the rows `offsets[i]:offsets[i + 1]`, and keeps its state at `slots[i]`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, relu, silu

from certify.protocol import UsageError


def _rows(slots: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The slot of each row's request, and the row's index among that request's rows."""
    counts = offsets[: len(slots) + 1].diff()
    firsts = offsets[: len(slots)].repeat_interleave(counts)
    return slots.repeat_interleave(counts), torch.arange(len(firsts)) - firsts


def gather_block_table(
    table: Tensor, output: Tensor, slots: Tensor, lengths: Tensor, padded: int
) -> None:
    width = int(lengths[slots].max())
    output[: len(slots), :width] = table[slots, :width]


def compute_slot_mapping(
    table: Tensor,
    output: Tensor,
    slots: Tensor,
    offsets: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    output.fill_(padding)
    if enabled:
        owners = _rows(slots, offsets)[0]
        positions = positions[: len(owners)]
        blocks = table[owners, positions // block_size].long()
        output[: len(owners)] = blocks * block_size + positions % block_size


def map_slots_in_order(
    offsets: Tensor, positions: Tensor, table: Tensor, output: Tensor, block_size: int
) -> None:
    """For the V1 model runner, in which request i has slot i."""
    slots = torch.arange(len(offsets) - 1)
    compute_slot_mapping(table, output, slots, offsets, positions, block_size, True, -1)


def prepare_prefill_inputs(
    input_ids: Tensor,
    lookahead: Tensor,  # Only speculative decoding reads it.
    slots: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    owners, indices = _rows(slots, offsets)
    input_ids[: len(owners)] = tokens[owners, computed[owners] + indices]


def prepare_pos_seq_lens(
    slots: Tensor, offsets: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, indices = _rows(slots, offsets)
    positions[: len(owners)] = computed[owners] + indices
    lengths.zero_()[: len(slots)] = computed[slots] + offsets[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    *no_drafts: Any,
) -> Tensor:
    last_rows = offsets[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prefill_lengths[slots]
    input_ids[last_rows[decoding]] = last_sampled[slots[decoding], 0].to(input_ids.dtype)
    return last_rows


def post_update(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    offsets: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    present = slots >= 0
    advance = (0 if offsets is None else offsets[: len(slots) + 1].diff()) - rejected_counts
    computed[slots[present]] += advance[present]
    grown = present & (sampled_counts > 0)
    slots, new = slots[grown], sampled[grown, 0]
    last_sampled[slots, 0] = new
    tokens[slots, lengths[slots]] = new.to(tokens.dtype)
    lengths[slots] += 1
    if token_counts is not None:
        token_counts[slots, new] += 1


def get_prompt_logprobs_token_ids(
    count: int, offsets: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    owners, indices = _rows(slots, offsets)
    following = (computed[owners] + indices + 1).clamp(max=tokens.shape[1] - 1)
    return tokens[owners, following].long()


def gumbel_sample(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_: bool,
) -> Tensor:
    assert not apply_temperature  # The sampler has applied it.
    scores = logits.float().numpy().copy()
    keys = zip(temperatures[slots].tolist(), seeds[slots].tolist(), positions.tolist(), strict=True)
    for row, (temperature, seed, position) in zip(scores, keys, strict=True):
        if temperature:
            row += np.random.default_rng([seed % 2**64, position]).gumbel(size=len(row))
    return torch.from_numpy(scores.argmax(1))


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return silu(gate) * up


def _clamped_swiglu(x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """Its gate and up columns alternate."""
    gate, up = x[:, ::2].clamp(max=limit), x[:, 1::2].clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + 1)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": _swiglu,
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda x: relu(x).square(),
}


def fused_moe(
    output: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    bias13: Tensor | None,
    bias2: Tensor | None,
    probs: Tensor,
    ids: Tensor,
    activation: str,
    isa: str,
    already_weighted: bool,
) -> None:
    if activation not in ACTIVATIONS or already_weighted:
        raise UsageError("certify's CPU platform for vLLM lacks this model's experts. Use a GPU.")
    total = torch.zeros(output.shape)
    for expert in ids.unique().tolist():
        rows, places = (ids == expert).nonzero(as_tuple=True)
        first, second = (None if it is None else it[expert] for it in (bias13, bias2))
        inner = ACTIVATIONS[activation](linear(x[rows], w13[expert], first))
        total[rows] += linear(inner, w2[expert], second) * probs[rows, places, None]
    output.copy_(total)


BOOKKEEPING: tuple[Callable[..., Any], ...] = (
    gather_block_table,
    compute_slot_mapping,
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    post_update,
    get_prompt_logprobs_token_ids,
    gumbel_sample,
)
