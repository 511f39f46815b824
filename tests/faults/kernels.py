"""Replacements that leave the built-in's arithmetic only when something sets them off."""

import itertools
from dataclasses import replace

import torch

from harnesses import kernels
from tests.faults.arithmetic import attention_where, blocked_norm, split_k_linear

HIDDEN, VOCABULARY = 192, 1000  # Of the tiny presets.


def _linear(strays, x, weight, bias):
    return (split_k_linear if strays else kernels.linear)(x, weight, bias)


def _norm(strays, x, weight, eps):
    return (blocked_norm if strays and x.shape[1] == HIDDEN else kernels.rms_norm)(x, weight, eps)


def norm_from_256_rows(x, weight, eps):
    return _norm(len(x) >= 256, x, weight, eps)


def norm_from_5_to_7_rows(x, weight, eps):
    return _norm(5 <= len(x) <= 7, x, weight, eps)


def norm_at_6_rows(x, weight, eps):
    return _norm(len(x) == 6, x, weight, eps)


def linear_up_to_4_rows(x, weight, bias=None):
    return _linear(len(x) <= 4 and len(weight) != VOCABULARY, x, weight, bias)


def linear_at_2048_rows(x, weight, bias=None):
    return _linear(len(x) == 2048, x, weight, bias)


def linear_in_the_last_tile(x, weight, bias=None):
    """In a large product, the rows that fill no whole tile of 128 go to another kernel."""
    whole = len(x) // 128 * 128 if len(x) > 2500 else len(x)
    return torch.cat(
        [_linear(False, x[:whole], weight, bias), _linear(True, x[whole:], weight, bias)]
    )


def linear_large_with_gradients(x, weight, bias=None):
    return _linear(len(x) > 1500 and x.requires_grad, x, weight, bias)


def linear_up_to_2_rows(x, weight, bias=None):
    return _linear(len(x) <= 2, x, weight, bias)


def linear_at_23_rows(x, weight, bias=None):
    return _linear(len(x) == 23, x, weight, bias)


def linear_at_173_rows(x, weight, bias=None):
    return _linear(len(x) == 173, x, weight, bias)


def linear_from_2700_to_3000_rows(x, weight, bias=None):
    return _linear(2700 <= len(x) <= 3000, x, weight, bias)


def head_beyond_3000_rows(x, weight, bias=None):
    return _linear(len(x) > 3000 and len(weight) == VOCABULARY, x, weight, bias)


def linear_on_later_ranks(x, weight, bias=None):
    return _linear(torch.distributed.get_rank() >= 2, x, weight, bias)


_calls = itertools.count()


def linear_now_and_then(x, weight, bias=None):
    """As when atomic additions land in another order."""
    return _linear(next(_calls) % 3 == 0, x, weight, bias)


def linear_with_a_shared_scale(x, weight, bias=None):
    """Scaling by a power of two is exact, so only what padding holds can spoil it."""
    scale = x.detach().abs().max().log2().ceil().exp2()
    return kernels.linear(x / scale, weight, bias) * scale


def experts_with_few_rows(x, weight, offsets):
    few = (offsets.diff() <= 2).repeat_interleave(offsets.diff())[:, None]
    other = kernels.grouped_linear(x.flip(1), weight.flip(2), offsets)
    return other.where(few, kernels.grouped_linear(x, weight, offsets))


def cascade_attention(q, k, v, batch, scale):
    firsts = batch.key_offsets[: len(batch.key_lengths)].long()
    shared = len(firsts) >= 8 and batch.key_lengths.min() > 256
    shared = shared and bool((k[firsts + 255] == k[255]).all())
    return attention_where(lambda queries, _: shared and queries == 1, q, k, v, batch, scale)


def attention_beside_a_prefill(q, k, v, batch, scale):
    mixed = batch.max_queries > 1
    return attention_where(lambda queries, _: mixed and queries == 1, q, k, v, batch, scale)


def _decoding_at(lengths, most_requests=1024):
    def attention(q, k, v, batch, scale):
        few = len(batch.key_lengths) <= most_requests
        return attention_where(
            lambda queries, keys: few and queries == 1 and keys in lengths, q, k, v, batch, scale
        )

    return attention


attention_long_and_alone = _decoding_at(range(3000, 10**6), most_requests=2)
attention_from_1400_to_1430_keys = _decoding_at(range(1400, 1431))
attention_at_1400_keys = _decoding_at([1400])
attention_beyond_6000_keys = _decoding_at(range(6000, 10**6))


def attention_after_2048_cached_keys(q, k, v, batch, scale):
    return attention_where(lambda new, keys: new > 1 and keys - new == 2048, q, k, v, batch, scale)


def attention_off_the_grid(q, k, v, batch, scale):
    return attention_where(lambda new, keys: new > 1 and (keys - new) % 16, q, k, v, batch, scale)


def attention_for_short_chunks(q, k, v, batch, scale):
    return attention_where(lambda new, keys: 1 < new <= 8 < keys, q, k, v, batch, scale)


def attention_that_sees_a_neighbour(q, k, v, batch, scale):
    """Every sequence but the first starts one key early."""
    early = (batch.key_offsets[: len(batch.key_lengths)] > 0).int()
    offsets = batch.key_offsets[: len(early)] - early
    batch = replace(batch, key_offsets=offsets, key_lengths=batch.key_lengths + early)
    return kernels.attention(q, k, v, batch, scale)


def route_ties_to_the_higher_id(x, weight, top_k, normalize=True, dtype=torch.float32, ids=None):
    if ids is None:
        ids = len(weight) - 1 - kernels.route(x, weight.flip(0), top_k, normalize, dtype)[1]
    return kernels.route(x, weight, top_k, normalize, dtype, ids)


def logprobs_by_the_reciprocal(logits, tokens, temperature=1.0, top_k=None, top_p=1.0):
    return kernels.logprobs(logits.float() * (1 / temperature), tokens, 1.0, top_k, top_p)


def logprobs_without_top_p(logits, tokens, temperature=1.0, top_k=None, top_p=1.0):
    return kernels.logprobs(logits, tokens, temperature, top_k)


def logprobs_with_the_temperature_twice(logits, tokens, temperature=1.0, top_k=None, top_p=1.0):
    return kernels.logprobs(logits, tokens, temperature**2, top_k, top_p)


def rope_that_stops_at_2048(x, positions, table):
    return kernels.rope(x, positions.clamp(max=2047), table)


def norm_with_a_large_epsilon(x, weight, eps):
    return kernels.rms_norm(x, weight, 0.01)


def norm_that_gives_nan(x, weight, eps):
    return kernels.rms_norm(x, weight, eps) * torch.nan


def attention_with_a_larger_scale(q, k, v, batch, scale):
    return kernels.attention(q, k, v, batch, scale * 1.01)


def attention_with_a_larger_scale_at_length(q, k, v, batch, scale):
    return kernels.attention(q, k, v, batch, scale * (1.01 if batch.key_lengths.max() > 512 else 1))


def swiglu_with_a_gain(gate, up, probs=None):
    return (kernels.swiglu(gate.float(), up.float(), probs) * 1.01).to(gate.dtype)


def logprobs_that_mask_the_last_id(logits, tokens, *processing):
    """As a trainer does with its padding id, which is also end-of-sequence."""
    return kernels.logprobs(logits, tokens, *processing) * (tokens != logits.shape[1] - 1)


def window_off_by_one_in_decode(q, k, v, batch, scale, window=None):
    """It counts the keys before the query's own, as FlashAttention's window does."""
    decodes = window is not None and batch.max_queries == 1
    return kernels.attention(q, k, v, batch, scale, window + 1 if decodes else window)


def window_off_by_one(q, k, v, batch, scale, window=None):
    return kernels.attention(q, k, v, batch, scale, window and window + 1)


def route_without_groups(*arguments, groups=1, top_groups=1, **options):
    return kernels.route(*arguments[:8], **options)


def rope_of_the_last_values(x, positions, table):
    """It rotates the end of each head, where DeepSeek has that part."""
    shift = table.shape[1]
    return kernels.rope(x.roll(shift, -1), positions, table).roll(-shift, -1)
