"""One token's logprob a row, in a single pass over the logits."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.exp import LOG2_E, accurate_exp
from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.tree import tree_sum

CHUNK = 4096  # part of the rounding contract


@triton.jit
def _summarise_chunks(
    summaries: tl.tensor,
    logits: tl.tensor,
    vocabulary: tl.tensor,
    stride: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    chunks = tl.cdiv(vocabulary, CHUNK)
    source = logits + (program // chunks).to(tl.int64) * stride
    column = program % chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    values = tl.load(source + column, column < vocabulary, float("-inf")).to(tl.float32)
    peak = tl.max(values, axis=1, keep_dims=True)
    shift = tl.where(peak == float("-inf"), 0.0, peak)
    # The fast exponential will do: its error grows only as a term's share of the sum vanishes.
    total = tree_sum(tl.exp2((values - shift) * LOG2_E))
    target = summaries + 2 * program.to(tl.int64) + tl.zeros((1, 1), tl.int64)
    tl.store(target, peak)
    tl.store(target + 1, total)


def _summarise(logits: torch.Tensor) -> torch.Tensor:
    """[rows, chunks, 2]: each chunk's maximum, and its sum of exponentials about that."""
    rows, vocabulary = logits.shape
    chunks = ceil_div(vocabulary, CHUNK)
    summaries = logits.new_empty((rows, chunks, 2), dtype=torch.float32)
    launch(_summarise_chunks, rows * chunks, summaries, logits, vocabulary, logits.stride(0), CHUNK)
    return summaries


@triton.jit
def _whole_row(
    summaries: tl.tensor, row: tl.tensor, chunks: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    chunk = tl.arange(0, BLOCK)[None, :]
    source = summaries + 2 * (row * chunks + chunk)
    peaks = tl.load(source, chunk < chunks, float("-inf"))
    totals = tl.load(source + 1, chunk < chunks, 0.0)
    peak = tl.max(peaks, axis=1, keep_dims=True)
    return peak, tree_sum(totals * accurate_exp(peaks - peak))


@triton.jit(do_not_specialize=["vocabulary", "stride"], do_not_specialize_on_alignment=["tokens"])
def _merge_chunks(
    out: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    stride: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    peak, total = _whole_row(summaries, row, tl.cdiv(vocabulary, CHUNK), BLOCK)
    token = tl.load(tokens + row)
    known = (token >= 0) & (token < vocabulary)
    logit = tl.load(logits + row * stride + token, known, float("nan")).to(tl.float32)
    tl.store(out + row, (logit - peak) - tl.log(total))


def log_softmax_at(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """`log_softmax(logits)[row, tokens[row]]` in float32, whatever the logits' own dtype.

    Each chunk of 4,096 logits is summed about its own maximum over a fixed tree, and the chunks
    over another. A NaN anywhere in the row gives NaN, as does a token outside the vocabulary.
    """
    summaries = _summarise(logits)
    rows, chunks, _ = summaries.shape
    out = logits.new_empty((rows,), dtype=torch.float32)
    launch(
        _merge_chunks,
        rows,
        *(out, summaries, logits, tokens.contiguous(), logits.shape[1], logits.stride(0)),
        *(CHUNK, max(64, next_power_of_two(chunks))),
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["grad", "tokens"])
def _log_softmax_backward(
    out: tl.tensor,
    grad: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    summaries: tl.tensor,
    vocabulary: tl.tensor,
    stride: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunks = tl.cdiv(vocabulary, CHUNK)
    row = (tl.program_id(0) // chunks).to(tl.int64)
    peak, total = _whole_row(summaries, row, chunks, BLOCK)
    column = tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    values = tl.load(logits + row * stride + column, column < vocabulary, 0.0).to(tl.float32)
    chosen = (column == tl.load(tokens + row)).to(tl.float32)
    slope = chosen - tl.exp2((values - peak) * LOG2_E) * (1.0 / total)
    tl.store(out + row * vocabulary + column, tl.load(grad + row) * slope, column < vocabulary)


def log_softmax_backward(
    grad: torch.Tensor, logits: torch.Tensor, tokens: torch.Tensor
) -> torch.Tensor:
    """In the logits' dtype, with no float32 copy of them."""
    summaries, out = _summarise(logits), logits.new_empty(logits.shape)
    rows, chunks, _ = summaries.shape
    launch(
        _log_softmax_backward,
        rows * chunks,
        *(out, grad.contiguous(), logits, tokens.contiguous(), summaries, logits.shape[1]),
        *(logits.stride(0), CHUNK, max(64, next_power_of_two(chunks))),
    )
    return out
