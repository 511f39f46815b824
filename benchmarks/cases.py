"""Each kernel and its peers, in BF16 at the shapes of Qwen3-8B and Qwen3-30B-A3B."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from timing import Call
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from harnesses import kernels

# (N, K) of each model's fused QKV, output and MLP projections.
LINEARS = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (5120, 2048), (2048, 4096)]
HEADS, WIDTH, PAGE, VOCABULARY = 32, 128, 16, 151_936
EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
BEYOND_CACHE = 150_000_000  # Bytes. Calls rotate through this much, as a model's layers do.
HAVE_VLLM = find_spec("vllm") is not None


@dataclass
class Case:
    shape: str
    rivals: dict[str, list[Call]]  # "ours" and the peers.
    traffic: float  # The fewest bytes that a call must move.
    operations: float = 0


def linear() -> Iterator[Case]:
    cuda = torch.get_default_device().type == "cuda"
    for columns, depth in LINEARS if cuda else LINEARS[-1:]:
        weights = [_random(columns, depth) for _ in _copies(2 * columns * depth)]
        for rows in (1, 8, 64, 256, 1024, 8192) if cuda else (1, 512):
            x, used = _random(rows, depth), weights[: 2 if rows > 256 else None]
            functions = {"ours": kernels.linear, "torch": functional.linear}
            yield Case(
                f"{rows} × {depth} → {columns}",
                {name: [partial(it, x, w) for w in used] for name, it in functions.items()},
                2 * (columns * depth + rows * (columns + depth)),
                2 * rows * columns * depth,
            )


def moe() -> Iterator[Case]:
    w1, w2 = _random(EXPERTS, 2 * INNER, HIDDEN) / 45, _random(EXPERTS, HIDDEN, INNER) / 28
    functions: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x, ids, probs: kernels.combine(kernels.experts(x, ids, probs, w1, w2))
    }
    if HAVE_VLLM:
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        functions["vLLM"] = lambda x, ids, probs: fused_experts(x, w1, w2, probs, ids)
    for rows in 1, 8, 64, 256, 1024, 4096:
        x = _random(rows, HIDDEN)
        tops = [torch.rand(rows, EXPERTS).topk(TOP_K) for _ in range(8 if rows < 64 else 2)]
        routes = [(top.indices.int(), top.values) for top in tops]
        used = sum(len(ids.unique()) for ids, _ in routes) / len(routes)
        yield Case(
            f"{rows} tokens",
            {name: [partial(it, x, *route) for route in routes] for name, it in functions.items()},
            2 * (used * 3 * INNER + 2 * rows) * HIDDEN,
            2 * rows * TOP_K * 3 * INNER * HIDDEN,
        )


def decode() -> Iterator[Case]:
    for kv_heads in 8, 4:
        for sequences in 1, 8, 64, 256:
            for length in 256, 8192:
                yield _attention(sequences, 1, length, kv_heads)


def prefill() -> Iterator[Case]:
    for kv_heads in 8, 4:
        for sequences, length in (64, 128), (8, 1024), (1, 8192):
            yield _attention(sequences, length, length, kv_heads)


def _attention(sequences: int, queries: int, length: int, kv_heads: int) -> Case:
    q = _random(sequences * queries, HEADS, WIDTH)
    offsets = torch.arange(sequences + 1, dtype=torch.int32) * queries
    lengths = torch.full((sequences,), length, dtype=torch.int32)
    table = torch.randperm(sequences * length // PAGE, dtype=torch.int32).view(sequences, -1)
    batch = kernels.AttentionBatch(offsets, lengths, queries, block_table=table)

    def unpaged(backend: SDPBackend, k: Tensor, v: Tensor) -> Tensor:
        heads = (it.view(sequences, -1, *it.shape[-2:]).transpose(1, 2) for it in (q, k, v))
        with sdpa_kernel(backend):  # Named, because importing vLLM switches cuDNN's off.
            return functional.scaled_dot_product_attention(
                *heads, is_causal=queries > 1, enable_gqa=True
            )

    functions: dict[str, Callable[..., Tensor]] = {
        "ours": lambda k, v: kernels.attention(q, k, v, batch, WIDTH**-0.5),
        "cuDNN": partial(unpaged, SDPBackend.CUDNN_ATTENTION),
        "FlashAttention 2": partial(unpaged, SDPBackend.FLASH_ATTENTION),
    }
    if HAVE_VLLM:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        paged = {"seqused_k": lengths, "block_table": table, "causal": True, "fa_version": 3}
        functions["FlashAttention 3"] = lambda k, v: flash_attn_varlen_func(
            q, k, v, queries, offsets, length, **paged
        )
    size = 4 * sequences * length * kv_heads * WIDTH
    caches = [_random(2, table.numel(), PAGE, kv_heads, WIDTH) for _ in _copies(size + q.nbytes)]
    return Case(
        f"{sequences} × {length} keys, {kv_heads} key heads",
        {name: [partial(it, *cache) for cache in caches] for name, it in functions.items()},
        size + 2 * q.nbytes,
        4 * len(q) * HEADS * WIDTH * (length - (queries - 1) / 2),
    )


def rms_norm() -> Iterator[Case]:
    functions: dict[str, Callable[..., object]] = {
        "ours": lambda x, gain: kernels.rms_norm(x, gain, 1e-6),
        "torch": lambda x, gain: functional.rms_norm(x, gain.shape, gain, 1e-6),
    }
    if HAVE_VLLM:
        from vllm._custom_ops import rms_norm as in_cuda

        functions["vLLM"] = lambda x, gain: in_cuda(torch.empty_like(x), x, gain, 1e-6)
    for width in 2048, 4096:
        for rows in 1, 256, 8192:
            gain = _random(width)
            inputs = [_random(rows, width) for _ in _copies(2 * rows * width)]
            rivals = {
                name: [partial(it, x, gain) for x in inputs] for name, it in functions.items()
            }
            yield Case(f"{rows} × {width}", rivals, 4 * rows * width)


def logprobs() -> Iterator[Case]:
    def stock(logits: Tensor, tokens: Tensor) -> Tensor:
        return logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None])

    functions: dict[str, Callable[..., Tensor]] = {"ours": kernels.logprobs, "torch": stock}
    for rows in 1, 256, 4096:
        tokens = torch.randint(VOCABULARY, (rows,))
        inputs = [_random(rows, VOCABULARY) for _ in _copies(2 * rows * VOCABULARY)]
        rivals = {name: [partial(it, x, tokens) for x in inputs] for name, it in functions.items()}
        yield Case(f"{rows} × {VOCABULARY}", rivals, 2 * rows * VOCABULARY)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _copies(size: int) -> range:
    return range(min(24, -(-BEYOND_CACHE // size)))


CASES = {it.__name__: it for it in (linear, moe, decode, prefill, rms_norm, logprobs)}
