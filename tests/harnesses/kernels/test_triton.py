"""The Triton kernels chained on a GPU: on very large tensors, and in a CUDA graph."""

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import gpu
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.triton_setup import (  # noqa: F401
    DEVICE,
    HALF,
    describe,
    integers,
    random,
    seeded,
)


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    rows, vocabulary = 2**31 // 151_936 + 100, 151_936
    x, weight = random(rows, 64), random(vocabulary, 64)
    tokens = torch.randint(vocabulary, (rows,), device=DEVICE)
    logits, last = gpu.matmul(x, weight, None, HALF), gpu.matmul(x[-2:], weight, None, HALF)
    assert_same_bits(logits[-2:], last)
    assert_same_bits(gpu.log_softmax_at(logits, tokens)[-2:], gpu.log_softmax_at(last, tokens[-2:]))


@pytest.mark.gpu
def test_a_cuda_graph_replays_every_operator_on_new_inputs():
    rows, hidden, experts, top_k = 8, 2048, 128, 8
    x, gain, table = random(rows, hidden), random(hidden), random(256, 128, dtype=torch.float32)
    router, up = random(experts, hidden) / 45, random(experts, 1536, hidden) / 45
    keys, values = random(2, 16, 16, 4, 128)
    pages = integers(range(16)).repeat(rows, 1)
    batch = describe([1] * rows, range(1, rows + 1), block_table=pages)
    every_expert = integers(range(experts + 1))

    def step():
        normed = gpu.rms_norm(x, gain, 1e-6)
        q = gpu.rope(normed.view(rows, -1, 128), batch.key_lengths - 1, table)
        mixed = gpu.attention(q, keys, values, batch, 0.1).view(rows, -1)
        scores = gpu.matmul(mixed, router, None, torch.float64)
        probs, ids = gpu.top_experts(scores, top_k, True, None)
        ids, order = ids.flatten().sort(stable=True)
        offsets = torch.searchsorted(ids, every_expert, out_int32=True)
        wide = gpu.grouped_matmul(mixed[order // top_k], up, offsets)
        active = gpu.swiglu(*wide.chunk(2, -1), probs.flatten()[order])
        logits = gpu.squared_relu(gpu.combine(active.view(rows, top_k, -1)), None)
        return gpu.exp(gpu.log_softmax_at(logits, batch.key_lengths))

    before = step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    x.normal_()
    batch.key_lengths.add_(200)
    graph.replay()
    assert_same_bits(replayed, step())
    assert replayed.isfinite().all()
    assert not torch.equal(replayed, before)
