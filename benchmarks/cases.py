"""Each kernel and its peers, in BF16 at the shapes of Qwen3-8B, Qwen3-30B-A3B and Nemotron."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from timing import Call
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from harnesses import kernels
from harnesses.kernels.mxfp8 import Mxfp8Tensor
from harnesses.kernels.mxfp8_linear import Mxfp8Weight

# (N, K) of each model's fused QKV, output and MLP projections.
LINEARS = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (5120, 2048), (2048, 4096)]
HEADS, WIDTH, PAGE, VOCABULARY = 32, 128, 16, 151_936
EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
SCAN_HEADS, SCAN_WIDTH, SCAN_GROUPS, SCAN_SIZE = 64, 64, 8, 128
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
    w1, w2 = _expert_weights()
    functions: dict[str, Callable[..., Tensor]] = {"ours": partial(_mix, w1, w2)}
    if HAVE_VLLM:
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        functions["vLLM"] = lambda x, ids, probs: fused_experts(x, w1, w2, probs, ids)
    return _routed(functions, (1, 8, 64, 256, 1024, 4096, 16384), 2)


def mxfp8() -> Iterator[Case]:
    weights: Any = _expert_weights()
    for weight in weights:
        weight.mxfp8 = Mxfp8Weight(Mxfp8Tensor.zeros(weight.shape, weight.device))
        weight.mxfp8.stored.write(weight)
    functions = {"ours": partial(_mix, *weights), "our BF16": partial(_mix, *_expert_weights())}
    return _routed(functions, (1, 8, 64, 256), 1)


def _expert_weights() -> tuple[Tensor, Tensor]:
    return _random(EXPERTS, 2 * INNER, HIDDEN) / 45, _random(EXPERTS, HIDDEN, INNER) / 28


def _mix(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
    return kernels.combine(kernels.experts(x, ids, probs, w1, w2))


def _routed(
    functions: Mapping[str, Callable[..., Tensor]], sizes: tuple[int, ...], itemsize: int
) -> Iterator[Case]:
    for rows in sizes:
        x = _random(rows, HIDDEN)
        tops = [torch.rand(rows, EXPERTS).topk(TOP_K) for _ in range(8 if rows < 64 else 2)]
        routes = [(top.indices.int(), top.values) for top in tops]
        used = sum(len(ids.unique()) for ids, _ in routes) / len(routes)
        yield Case(
            f"{rows} tokens",
            {name: [partial(it, x, *route) for route in routes] for name, it in functions.items()},
            (itemsize * used * 3 * INNER + 4 * rows) * HIDDEN,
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


def scan() -> Iterator[Case]:
    for sequences, length in (8, 2048), (1, 16384):
        yield _scan(sequences, length, trains=False)


def scan_training() -> Iterator[Case]:
    for sequences, length in (8, 2048), (1, 16384):
        yield _scan(sequences, length, trains=True)


def _scan(sequences: int, length: int, trains: bool) -> Case:
    batch = kernels.StateBatch(torch.arange(sequences + 1, dtype=torch.int32) * length)
    shapes = (SCAN_HEADS, SCAN_WIDTH), (SCAN_HEADS,), *[(SCAN_GROUPS, SCAN_SIZE)] * 2
    streams = [_random(sequences * length, *shape) for shape in shapes]
    a_log, d, dt_bias = _random(SCAN_HEADS), _random(SCAN_HEADS), _random(SCAN_HEADS) - 3
    leaves = [it.requires_grad_(trains) for it in (*streams, a_log, d, dt_bias)]
    grad = torch.randn_like(streams[0])

    def chunked() -> Tensor:
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        x, dt, b, c = (it.unflatten(0, (sequences, length)) for it in streams)
        options = {"D": d, "dt_bias": dt_bias, "dt_softplus": True}
        return mamba_chunk_scan_combined(x, dt, -a_log.float().exp(), b, c, 128, **options)

    def run(forward: Callable[[], Tensor]) -> object:
        y = forward()
        return torch.autograd.grad(y, leaves, grad.view_as(y)) if trains else y

    functions = {"ours": lambda: kernels.mamba_scan(*streams, a_log, d, dt_bias, batch)}
    if find_spec("mamba_ssm"):
        functions["mamba-ssm"] = chunked
    return Case(
        f"{sequences} × {length} tokens",
        {name: [partial(run, it)] for name, it in functions.items()},
        (sum(it.nbytes for it in streams) + grad.nbytes) * (3 if trains else 1),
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


CASES = {
    it.__name__: it
    for it in (linear, moe, mxfp8, decode, prefill, scan, scan_training, rms_norm, logprobs)
}
