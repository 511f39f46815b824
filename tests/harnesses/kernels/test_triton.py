"""The Triton kernels: right against float64, and the same bits under every tile and layout.

On a GPU these run at the shapes of Qwen3-8B and Qwen3-30B-A3B. test_triton_offline.py runs them
at small shapes in Triton's interpreter.
"""

import dataclasses
import importlib
import itertools
import math
import os

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import AttentionBatch, Kernels, gpu, swiglu

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]

DEVICE = "cpu" if INTERPRETED else "cuda"
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter rounds bf16 wrongly
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 3e-6, torch.float64: 1e-13}

attention_module = importlib.import_module("harnesses.kernels.gpu.attention")
matmul_module = importlib.import_module("harnesses.kernels.gpu.matmul")
persistent_module = importlib.import_module("harnesses.kernels.gpu.persistent_matmul")
experts_module = importlib.import_module("harnesses.kernels.gpu.experts")
grouped_module = importlib.import_module("harnesses.kernels.gpu.grouped_matmul")


def sized(small, real):
    return small if INTERPRETED else real


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def interpreter_like_hardware(monkeypatch):
    """Walk K in order, which the interpreter's BLAS does not, and let it loop under NumPy 2.4+."""
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    def dot_in_order(self, a, b, start, *_):
        total = start.data.copy()
        left, right = a.data.astype(total.dtype), b.data.astype(total.dtype)
        for k in range(left.shape[1]):
            total += np.outer(left[:, k], right[k])
        return interpreter.TensorHandle(total, start.dtype.scalar)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_in_order)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


def random(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE).to(dtype)


def integers(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def misaligned(x):
    """The same values at an odd address with odd strides, surrounded by NaN."""
    return x.new_full((*x.shape[:-1], x.shape[-1] + 3), math.nan)[..., 1:-2].copy_(x)


def assert_same_bits(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    view = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    differing = int((a.contiguous().view(view) != b.contiguous().view(view)).sum())
    assert differing == 0, f"{differing} of {a.numel()} elements differ"


def assert_right(result, reference, slack=1):
    error = float((result.double() - reference).norm() / reference.norm())
    assert error < slack * TOLERANCE[result.dtype]


def assert_rows_independent(operator, x, *per_row):
    """Slices of the rows, a misaligned copy and no rows at all agree with the whole batch."""
    whole = operator(x, *per_row)
    for rows in (slice(0, 0), slice(3, 4), slice(1, 6)):
        assert_same_bits(operator(x[rows], *(other[rows] for other in per_row)), whole[rows])
    assert_same_bits(operator(misaligned(x), *per_row), whole)
    return whole


@pytest.mark.parametrize(
    ("dtype", "depth", "columns"),
    sized(
        [(HALF, 70, 41), (torch.float32, 64, 33)],
        [
            (HALF, 4096, 6144),
            (HALF, 12288, 4096),
            (HALF, 2048, 128),
            (torch.float16, 100, 515),
            (torch.float32, 2048, 128),
        ],
    ),
    ids=str,
)
def test_matmul_has_the_same_bits_under_every_tile(monkeypatch, dtype, depth, columns):
    x = random(sized(19, 1100), depth, dtype=dtype)
    weight, bias = random(columns, depth, dtype=dtype), random(columns, dtype=dtype)
    # Float32 shows the accumulator itself, where rounding to 16 bits would hide most changes.
    whole = assert_rows_independent(lambda x: gpu.matmul(x, weight, bias, torch.float32), x)
    assert_right(whole, x.double() @ weight.double().T + bias.double(), slack=10)
    assert_same_bits(gpu.matmul(x, weight, bias, dtype), whole.to(dtype))
    assert_same_bits(gpu.matmul(x, weight[5:22], bias[5:22], torch.float32), whole[:, 5:22])
    for tile in matmul_module.TILES if x.itemsize == 2 else matmul_module.FLOAT32_TILES:
        monkeypatch.setattr(matmul_module, "choose_tile", lambda *_, tile=tile: tile)
        assert_same_bits(gpu.matmul(x, weight, bias, torch.float32), whole)


@pytest.mark.parametrize(
    ("depth", "columns"), sized([(72, 40)], [(4096, 6144), (2688, 10304), (72, 40)])
)
def test_the_persistent_matmul_has_the_same_bits_under_every_tile(monkeypatch, depth, columns):
    x, weight = random(sized(19, 1100), depth + 8)[:, 8:], random(columns, depth)
    expected = gpu.matmul(x, weight, None, torch.float32).to(HALF)
    monkeypatch.delattr(matmul_module, "_matmul")
    for tile in persistent_module.TILES:
        monkeypatch.setattr(persistent_module, "choose_tile", lambda *_, tile=tile: tile)
        assert_same_bits(gpu.matmul(x, weight, None, HALF), expected)


def test_an_empty_sum_is_zero():
    x, weight, bias = random(3, 0), random(5, 0), random(5)
    assert_same_bits(gpu.matmul(x, weight, bias, HALF), bias.expand(3, 5))
    assert_same_bits(gpu.grouped_matmul(x, weight[None], integers([0, 3])), x.new_zeros(3, 5))


def test_matmul_accumulates_in_float64_for_the_router():
    x, weight = random(37, sized(70, 2048)), random(sized(9, 128), sized(70, 2048))
    whole = assert_rows_independent(lambda x: gpu.matmul(x, weight, None, torch.float64), x)
    assert_right(whole, x.double() @ weight.double().T)


@pytest.mark.parametrize(
    ("dtype", "experts", "depth", "columns"),
    sized(
        [(HALF, 4, 70, 41), (HALF, 4, 72, 41)],  # Only the second suits the copy engine.
        [(HALF, 128, 2048, 1536), (HALF, 128, 768, 2048), (torch.float32, 5, 70, 41)],
    ),
    ids=str,
)
def test_grouped_matmul_has_the_bits_of_matmul(monkeypatch, dtype, experts, depth, columns):
    counts = itertools.islice(itertools.cycle([0, 17, 1, sized(16, 300), 0, 64, 129]), experts)
    bounds = [0, *itertools.accumulate(counts)]
    x = random(bounds[-1] + 21, depth, dtype=dtype)
    x[bounds[-1] :] = math.nan
    weight = random(experts, columns, depth, dtype=dtype)
    expected = x.new_zeros(len(x), columns)
    for expert, (start, end) in enumerate(itertools.pairwise(bounds)):
        expected[start:end] = gpu.matmul(x[start:end], weight[expert], None, dtype)
    tiles = [tile for _, tile in grouped_module.TILES]
    for tile in tiles if x.itemsize == 2 else matmul_module.FLOAT32_TILES:
        monkeypatch.setattr(grouped_module, "choose_tile", lambda *_, tile=tile: tile)
        assert_same_bits(gpu.grouped_matmul(x, weight, integers(bounds)), expected)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(("width", "inner"), sized([(24, 20), (64, 24)], [(2048, 776)]))
def test_fused_experts_have_the_bits_of_their_parts(monkeypatch, gated, width, inner):
    rows, experts = sized((9, 3), (700, 16))
    x, probs = random(rows, width), torch.rand(rows, 2, device=DEVICE)
    w1, w2 = random(experts, inner * (1 + gated), width) / 9, random(experts, width, inner) / 9
    ids = torch.randint(experts + 4, (rows, 2), device=DEVICE)  # Ours start at 2.
    expected = x.new_zeros(rows, 2, width)
    for expert in range(experts):
        row, slot = (ids == expert + 2).nonzero(as_tuple=True)
        hidden = gpu.matmul(x[row], w1[expert], None, HALF)
        if gated:
            hidden = gpu.swiglu(*hidden.chunk(2, 1), probs[row, slot])
        else:
            hidden = gpu.squared_relu(hidden, probs[row, slot])
        expected[row, slot] = gpu.matmul(hidden, w2[expert], None, HALF)
    assert 0 < expected.count_nonzero() < expected.numel()
    for _, tile in grouped_module.TILES[:: sized(2, 1)]:
        for module in experts_module, grouped_module:
            monkeypatch.setattr(module, "choose_tile", lambda *_, tile=tile: tile)
        assert_same_bits(gpu.experts(x, ids, probs, w1, w2, 2), expected)
    assert_same_bits(gpu.experts(x[:1], ids[:1], probs[:1], w1, w2, 2), expected[:1])
    assert gpu.experts(x[:0], ids[:0], probs[:0], w1, w2, 2).shape == (0, 2, width)


@pytest.mark.gpu
def test_experts_are_fused_unless_a_part_is_replaced_or_observed():
    class Observed(Kernels):
        def call(self, *arguments):
            return super().call(*arguments)

    ids, probs = integers([0, 1]).repeat(3, 1), torch.rand(3, 2, device=DEVICE)
    inputs = random(3, 64), ids, probs, random(2, 64, 64), random(2, 64, 32)
    stacks = Kernels(), Kernels({"swiglu": swiglu}), Observed()
    for stack in stacks:
        assert_same_bits(stack.experts(*inputs), gpu.experts(*inputs, 0))
    assert [stack.calls["swiglu"] for stack in stacks] == [0, 1, 1]


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("width", sized([70], [128, 577, 2048, 4096]))
def test_rms_norm(dtype, width):
    x, weight = random(sized(19, 3000), width, dtype=dtype), random(width, dtype=dtype)
    whole = assert_rows_independent(lambda x: gpu.rms_norm(x, weight, 1e-3), x)
    assert_right(whole, torch.rms_norm(x.double(), [width], weight.double(), 1e-3))


@pytest.mark.parametrize(("dtype", "width"), [(HALF, 128), (torch.float32, 48)], ids=str)
def test_rope_rounds_each_product(dtype, width):
    x, table = random(9, 3, width, dtype=dtype), random(50, width, dtype=torch.float32)
    positions = torch.randint(50, (9,), device=DEVICE)
    whole = assert_rows_independent(lambda x, at: gpu.rope(x, at, table), x, positions)
    (low, high), (cos, sin) = x.float().chunk(2, -1), table[positions, None].chunk(2, -1)
    expected = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
    assert_same_bits(whole, expected.to(dtype))
    assert gpu.rope(x[:2], integers([-1, 50]), table).isnan().all()


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("width", sized([70], [128, 2048, 4096, 4098]))
def test_a_fused_norm_has_the_bits_of_its_parts(dtype, width):
    rows, weight = sized(7, 1000), random(width, dtype=dtype)
    x, residual = (random(rows, width, dtype=dtype) for _ in range(2))
    for layout in torch.clone, misaligned:
        y, total = gpu.add_rms_norm(layout(x), layout(residual), weight, 1e-3)
        assert_same_bits(total, x + residual)
        assert_same_bits(y, gpu.rms_norm(x + residual, weight, 1e-3))


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("width", sized([16], [16, 128, 256]))
def test_a_fused_rope_has_the_bits_of_its_parts(dtype, width):
    rows, weight = sized(7, 3000), random(width, dtype=dtype)
    x = random(rows, 7, width, dtype=dtype)[:, 1:6]  # As queries lie beside their keys.
    table = random(50, width, dtype=torch.float32)
    positions = torch.randint(50, (rows,), device=DEVICE)
    whole = assert_rows_independent(
        lambda x, at: gpu.rope(x, at, table, weight, 1e-3), x, positions
    )
    normalised = gpu.rms_norm(x.flatten(0, 1), weight, 1e-3).view(x.shape)
    assert_same_bits(whole, gpu.rope(normalised, positions, table))


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_activations(dtype):
    gate, up = (3 * random(9, sized(600, 1536), dtype=dtype)).chunk(2, -1)
    probs = torch.rand(9, device=DEVICE)
    gated = torch.nn.functional.silu(gate.double()) * up.double()
    assert_right(assert_rows_independent(gpu.swiglu, gate, up, probs), gated * probs[:, None])
    assert_right(gpu.swiglu(gate, up, None), gated)
    squared = assert_rows_independent(gpu.squared_relu, gate, probs)
    assert_same_bits(squared, (gate.float().relu().square() * probs[:, None]).to(dtype))
    assert gpu.squared_relu(gate * math.nan, None).isnan().all()


def test_exp_is_accurate_over_its_whole_range():
    x = torch.linspace(-87, 88.7, 5001, device=DEVICE)
    assert (gpu.exp(x) / x.double().exp() - 1).abs().max() < 4e-7
    edges = torch.tensor([-math.inf, -200, -100, 0, 89, math.inf], device=DEVICE)
    assert_same_bits(gpu.exp(edges), edges.double().exp().float())
    assert gpu.exp(edges * math.nan).isnan().all()


def test_combine_sums_in_float64():
    outputs = random(7, 8, sized(70, 2048))
    outputs[:, 0], outputs[:, -1] = 2.0**15, -(2.0**15)
    expected = sum(outputs.double().unbind(1)).float().to(HALF)
    assert_same_bits(assert_rows_independent(gpu.combine, outputs), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("experts", "top_k"), sized([(7, 3)], [(128, 8), (7, 3), (4, 1)]))
def test_top_experts(dtype, experts, top_k):
    scores = random(7, experts, dtype=dtype).mul(2).round()  # with many ties
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    ids = best.sort().values
    shares = scores.double().softmax(1).gather(1, ids)
    assert_same_bits(gpu.top_experts(scores, top_k, True, None)[1], ids.int())
    assert_right(gpu.top_experts(scores, top_k, False, None)[0], shares)
    whole = assert_rows_independent(lambda x: gpu.top_experts(x, top_k, True, None)[0], scores)
    assert_right(whole, shares / shares.sum(1, keepdim=True))
    assert_same_bits(gpu.top_experts(scores, top_k, True, best)[0], whole)
    assert_same_bits(gpu.top_experts(-scores, top_k, True, best)[1], ids.int())
    unlikely = scores[:1].scatter(1, best[:1], scores.gather(1, best[:1]) - 1000)
    assert_same_bits(gpu.top_experts(unlikely, top_k, True, best[:1])[0], whole[:1])
    probs, ids = gpu.top_experts(scores[:1] * math.nan, top_k, True, None)
    assert probs.isnan().all()
    assert ids.tolist() == [list(range(top_k))]


@pytest.mark.parametrize("vocabulary", sized([4099], [49_155, 151_936, 262_144]))
def test_log_softmax_at(vocabulary):
    logits = 4 * random(sized(6, 300), vocabulary)
    logits[1, :4096] = -math.inf
    tokens = torch.randint(4096, vocabulary, (len(logits),), device=DEVICE)
    whole = assert_rows_independent(gpu.log_softmax_at, logits, tokens)
    assert_right(whole, logits.double().log_softmax(1).gather(1, tokens[:, None])[:, 0])
    assert_same_bits(gpu.log_softmax_at(logits.float(), tokens), whole)
    logits[:2, 7] = math.nan
    tokens[2], tokens[3] = vocabulary, 7
    logits[3, 7] = -math.inf
    result = gpu.log_softmax_at(logits[:4], tokens[:4])
    assert result[:3].isnan().all()
    assert result[3] == -math.inf


def describe(counts, lengths, first_query=0, **where):
    return AttentionBatch(
        query_offsets=integers(itertools.accumulate(counts, initial=first_query)),
        key_lengths=integers(lengths),
        max_queries=max(counts),
        **where,
    )


def paginate(k, v, lengths, page):
    """Scatter packed keys and values over shuffled pages of one cache that is otherwise NaN."""
    most = math.ceil(max(lengths) / page)
    table = torch.randperm(len(lengths) * most, device=DEVICE).view(-1, most)
    cache = k.new_full((table.numel(), 2, page, *k.shape[1:]), math.nan)
    for pages, keys, values in zip(table, k.split(lengths), v.split(lengths), strict=True):
        position = torch.arange(len(keys), device=DEVICE)
        cache[pages[position // page], 0, position % page] = keys
        cache[pages[position // page], 1, position % page] = values
    return cache[:, 0], cache[:, 1], table.int()


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "group", "width", "page"),
    sized(
        [(HALF, 2, 3, 24, 16), (torch.float32, 2, 1, 16, 32)],
        [
            (HALF, 8, 4, 128, 16),
            (HALF, 4, 8, 128, 256),
            (HALF, 3, 3, 64, 48),
            (HALF, 2, 1, 32, 64),
            (HALF, 2, 2, 256, 64),
            (torch.float16, 2, 7, 48, 32),
            (torch.float32, 2, 3, 48, 16),
        ],
    ),
    ids=str,
)
def test_attention_decodes_the_bits_of_its_prefill(dtype, kv_heads, group, width, page):
    lengths = sized([70, 0, 3], [1500, 0, 1, 64, 65, 333])
    offsets = [0, *itertools.accumulate(lengths)]
    q = random(offsets[-1], kv_heads * group, width, dtype=dtype)
    k, v = random(2, offsets[-1], kv_heads, width, dtype=dtype)
    scale = width**-0.5
    packed = describe(lengths, lengths, key_offsets=integers(offsets))
    whole = gpu.attention(q, k, v, packed, scale)
    reference = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x[start:end].double().transpose(0, 1) for x in (q, k, v)),
            is_causal=True,
            enable_gqa=True,
        ).transpose(0, 1)
        for start, end in itertools.pairwise(offsets)
        if end > start
    ]
    assert_right(whole, torch.cat(reference))

    last = (q[:, -group:], k[:, -1:], v[:, -1:])
    assert_same_bits(gpu.attention(*map(misaligned, last), packed, scale), whole[:, -group:])
    one_head = gpu.attention(q[:, :1], k[:, :1], v[:, :1], packed, scale)
    assert_same_bits(one_head, whole[:, :1])

    keys, values, table = paginate(k, v, lengths, page)
    for chunk in (1, 2, sized(9, 200)):  # decode, speculative decode, chunked prefill
        counts = [min(chunk, length) for length in lengths]
        rows = [
            row for end, n in zip(offsets[1:], counts, strict=True) for row in range(end - n, end)
        ]
        counts[1] = 1  # a query with no keys, and a padding row at either end
        rows = integers([-1, *rows[: counts[0]], -1, *rows[counts[0] :], -1])
        batch = describe(counts, lengths, first_query=1, block_table=table)
        expected = whole[rows].masked_fill(rows[:, None, None] < 0, 0)
        assert_same_bits(gpu.attention(q[rows], keys, values, batch, scale), expected)

    # Every step of the first sequence, each as a request of its own.
    steps = integers(range(0, lengths[0], sized(16, 1)))
    shared = table[:1].expand(len(steps), -1)
    for bound in (1, 100):
        batch = describe([1] * len(steps), (steps + 1).tolist(), block_table=shared)
        batch = dataclasses.replace(batch, max_queries=bound)
        assert_same_bits(gpu.attention(q[steps], keys, values, batch, scale), whole[steps])


@pytest.mark.parametrize(("dtype", "page"), sized([(HALF, 16)], [(HALF, 16), (torch.float32, 256)]))
def test_attention_has_the_same_bits_however_many_programs_share_the_keys(monkeypatch, dtype, page):
    lengths, width = sized([1030, 0, 513], [9000, 0, 513, 512, 1]), sized(16, 128)
    counts = [3, 1, 2, 1, 1][: len(lengths)]
    q = random(sum(counts) + 3, 4, width, dtype=dtype)
    k, v = random(2, sum(lengths), 1, width, dtype=dtype)
    keys, values, table = paginate(k, v, lengths, page)
    batch = describe(counts, lengths, first_query=1, block_table=table)
    q.new_empty = lambda *a, **k: torch.Tensor.new_empty(q, *a, **k).fill_(math.nan)
    launched, launch = [], attention_module.launch
    monkeypatch.setattr(
        attention_module, "launch", lambda *a, **k: launched.append(a[1]) or launch(*a, **k)
    )

    prefill = gpu.attention(q, keys, values, dataclasses.replace(batch, max_queries=99), 0.3)
    weights = (q[3].double() @ k[: lengths[0], 0].double().T * 0.3).softmax(1)
    assert_right(prefill[3], weights @ v[: lengths[0], 0].double(), slack=2)
    assert not prefill[[0, 4, -2, -1]].any()
    for workers in 1, 2, 3:
        launched.clear()
        monkeypatch.setattr(attention_module, "RESIDENT", workers * len(lengths))
        assert_same_bits(gpu.attention(q, keys, values, batch, 0.3), prefill)
        assert launched[0] == workers * len(lengths)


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
