"""The Triton kernels of hybrids: at Nemotron-3-Nano's shapes on a GPU, small when interpreted."""

from importlib import import_module

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import cpu, gpu
from harnesses.kernels.gpu.mamba_prefill import suits
from tests.harnesses.kernels import checks, recurrent
from tests.harnesses.kernels.recurrent import packed
from tests.harnesses.kernels.triton_setup import (  # noqa: F401
    DEVICE,
    HALF,
    INTERPRETED,
    assert_right,
    interpreter_like_hardware,
    misaligned,
    pytestmark,
    random,
    seeded,
    sized,
)

LENGTHS = sized([1, 5], [1, 300, 2, 129])
MIXED = [*[1] * 40, 700, 0, 9, 700, 1, 33]  # Many more programs than a GPU holds at once.
HEADS, WIDTH, GROUPS, SIZE = sized((2, 9, 2, 5), (64, 64, 8, 128))
dtypes = pytest.mark.parametrize("dtype", sized([HALF], [HALF, torch.float32]))
orders = pytest.mark.parametrize("after", [False, True])


def doubles(tensors):
    return [tensor.double() for tensor in tensors]


def conv_inputs(tokens, dtype=HALF):
    channels = sized(70, 6144)
    return [random(*it, dtype=dtype) for it in ((tokens, channels), (channels, 4), (channels,))]


def scan_inputs(tokens, dtype=HALF):
    shapes = (HEADS, WIDTH), (HEADS,), (GROUPS, SIZE), (GROUPS, SIZE)
    streams = [random(tokens, *shape, dtype=dtype) for shape in shapes]
    return [*streams, random(HEADS), random(HEADS), random(HEADS) - 3]


@dtypes
@pytest.mark.parametrize("kept", [3, 4])
def test_causal_conv(dtype, kept, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(import_module(gpu.causal_conv.__module__), "_PIECE", 16)
    lengths = sized([2, 19], LENGTHS)
    x, *parameters = inputs = conv_inputs(sum(lengths), dtype)
    result = gpu.causal_conv(*inputs, packed(lengths, DEVICE), None)
    formula = recurrent.each_sequence(recurrent.conv_formula, lengths, 1)
    checks.assert_close(result, formula(*doubles(inputs)))
    state = x.new_empty((8, x.shape[1], kept))
    recurrent.assert_any_schedule_gives_the_same_bits(
        lambda x, *rest: gpu.causal_conv(misaligned(x), *parameters, *rest),
        *([x], lengths, state if kept == 4 else state.mT.contiguous().mT, kept),
    )


@dtypes
def test_mamba_scan(dtype):
    inputs = scan_inputs(sum(LENGTHS), dtype)
    result = gpu.mamba_scan(*inputs, packed(LENGTHS, DEVICE), None)
    formula = recurrent.each_sequence(recurrent.scan_formula, LENGTHS, 4)
    checks.assert_close(result, formula(*doubles(inputs)))
    odd = gpu.mamba_scan(*map(misaligned, inputs), packed(LENGTHS, DEVICE), None)
    checks.assert_same_bits(odd, result)
    state = torch.empty(8, 2, HEADS, WIDTH, SIZE, device=DEVICE)[:, 1]
    recurrent.assert_any_schedule_gives_the_same_bits(
        lambda *it: gpu.mamba_scan(*it[:4], *inputs[4:], *it[4:]), inputs[:4], LENGTHS, state, 0
    )


@dtypes
@orders
def test_gated_rms_norm(dtype, after):
    groups = sized(GROUPS, 32 if after else GROUPS)
    rows, width = sized((3, 2 * 21), (300, 4096))
    inputs = random(rows, width, dtype=dtype), random(rows, width, dtype=dtype), random(width)
    result = gpu.gated_rms_norm(*inputs, 1e-5, groups, after)
    checks.assert_close(result, recurrent.norm_formula(*doubles(inputs), 1e-5, groups, after))
    alone = [misaligned(tensor[-1:]) for tensor in inputs[:2]]
    checks.assert_same_bits(gpu.gated_rms_norm(*alone, inputs[2], 1e-5, groups, after), result[-1:])


def assert_gradients(backward, formula, inputs, streams, lengths, slack):
    """Against float64, with NaN in the rows of padding before, between and after the sequences."""
    leaves = [it.double().requires_grad_() for it in inputs]
    result = recurrent.each_sequence(formula, lengths, streams)(*leaves)
    grad = random(*result.shape)
    expected = torch.autograd.grad(result, leaves, grad.double())

    first, *others = lengths
    batch = packed([first, 3, 0, *others], DEVICE, [0, -1, *range(1, 1 + len(lengths))], start=2)
    real = batch.owners(sum(lengths) + 6) >= 0

    def padded(it):
        return it.new_full((len(real), *it.shape[1:]), torch.nan).index_put((real,), it)

    arguments = padded(grad), *map(padded, inputs[:streams]), *inputs[streams:], batch
    found = backward(*arguments)
    for index, (gradient, exact) in enumerate(zip(found, expected, strict=True)):
        if index < streams:
            assert not gradient[~real].any()
        assert_right((gradient[real] if index < streams else gradient).to(HALF), exact, slack)
    for again, gradient in zip(backward(*arguments), found, strict=True):
        checks.assert_same_bits(again, gradient)


def test_the_scans_gradients():
    lengths = sized([3, 135], LENGTHS)
    inputs = scan_inputs(sum(lengths))
    assert_gradients(gpu.mamba_scan_backward, recurrent.scan_formula, inputs, 4, lengths, 2)


def test_the_convolutions_gradients():
    lengths = sized([2, 70], LENGTHS)
    inputs = conv_inputs(sum(lengths))
    assert_gradients(gpu.causal_conv_backward, recurrent.conv_formula, inputs, 1, lengths, 1)


@orders
def test_the_gated_norms_gradients(after):
    groups = sized(GROUPS, 32 if after else GROUPS)
    rows, width = sized((34, 2 * 21), (300, 4096))
    grad, *inputs = random(rows, width), random(rows, width), random(rows, width), random(width)
    leaves = [it.requires_grad_() for it in doubles(inputs)]
    exact = recurrent.norm_formula(*leaves, 1e-5, groups, after)
    expected = torch.autograd.grad(exact, leaves, grad.double())
    found = gpu.gated_rms_norm_backward(grad, *map(misaligned, inputs), 1e-5, groups, after)
    for gradient, wanted in zip(found, expected, strict=True):
        assert_right(gradient.to(HALF), wanted)


@pytest.mark.parametrize(("dtype", "normalize"), [(torch.float32, True), (torch.float64, False)])
def test_top_sigmoids_agrees_with_the_cpu(dtype, normalize):
    rows, experts, top_k = sized((3, 11, 3), (100, 128, 6))
    scores, bias = random(rows, experts, dtype=dtype), random(experts, dtype=torch.float32) / 4
    probs, ids = gpu.top_sigmoids(scores, bias, top_k, normalize, 2.5, None)
    expected = cpu.top_sigmoids(scores.cpu(), bias.cpu(), top_k, normalize, 2.5, None)
    checks.assert_close(probs, expected[0].double())
    checks.assert_same_bits(ids, expected[1])
    checks.assert_same_bits(gpu.top_sigmoids(scores, bias, top_k, normalize, 2.5, ids)[0], probs)


if not INTERPRETED:

    @dtypes
    def test_a_long_scan_has_the_bits_and_the_state_of_decode_steps(dtype):
        inputs, start = scan_inputs(21, dtype), random(2, HEADS, WIDTH, SIZE, dtype=torch.float32)
        inputs[0][:, 0], start[:, 0] = -0.0, -0.0  # Tokens past the end must keep a zero's sign.
        inputs[2][:, 0].abs_()
        whole, stepped = start.clone(), start.clone()
        batch, one = packed([18, 3], DEVICE, [1, 2]), packed([1], DEVICE, [1])
        assert suits(inputs[0], inputs[2], batch) and not suits(inputs[0][:1], inputs[2], one)
        result = gpu.mamba_scan(*inputs, batch, whole)
        for at in range(18):
            step = gpu.mamba_scan(
                *(it[at : at + 1] for it in inputs[:4]), *inputs[4:], one, stepped
            )
            checks.assert_same_bits(step[0], result[at])
        checks.assert_same_bits(whole, stepped)
        assert not result[18:].any()  # Its slot is outside the state.

    def test_a_prefill_among_decodes_has_the_bits_of_the_general_kernel(monkeypatch):
        inputs, batch = scan_inputs(sum(MIXED)), packed(MIXED, DEVICE)
        states = random(len(MIXED), HEADS, WIDTH, SIZE, dtype=torch.float32).repeat(2, 1, 1, 1, 1)
        assert suits(inputs[0], inputs[2], batch)
        result = gpu.mamba_scan(*inputs, batch, states[0])
        monkeypatch.setattr(import_module(f"{gpu.__name__}.mamba_scan"), "suits", lambda *_: False)
        checks.assert_same_bits(result, gpu.mamba_scan(*inputs, batch, states[1]))
        checks.assert_same_bits(*states)

    def test_decode_steps_replay_from_a_cuda_graph():
        (x, *taps), scan = conv_inputs(64), scan_inputs(64)
        batch = packed([1, 1, 1], DEVICE, [2, -1, 0])
        eager = [x.new_zeros((3, x.shape[1], 4)), torch.zeros(3, HEADS, WIDTH, SIZE, device=DEVICE)]
        captured = [state.clone() for state in eager]

        def step(states):
            convolved = gpu.causal_conv(x, *taps, batch, states[0])
            return convolved, gpu.mamba_scan(*scan, batch, states[1])

        expected, graph = [step(eager) for _ in range(3)][-1], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step(captured)
        for _ in range(3):
            graph.replay()
        for found, wanted in zip((*results, *captured), (*expected, *eager), strict=True):
            checks.assert_same_bits(found, wanted)
