"""The delta rule's Triton kernels: at Qwen3.5's shapes on a GPU, small when interpreted."""

from importlib import import_module

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import gpu
from harnesses.kernels.gpu.delta_prefill import suits
from tests.harnesses.kernels import checks, recurrent
from tests.harnesses.kernels.recurrent import packed
from tests.harnesses.kernels.test_triton_mamba import MIXED, assert_gradients, doubles, dtypes
from tests.harnesses.kernels.triton_setup import (  # noqa: F401
    DEVICE,
    HALF,
    INTERPRETED,
    interpreter_like_hardware,
    misaligned,
    pytestmark,
    random,
    seeded,
    sized,
)

LENGTHS = sized([1, 3], [1, 300, 2, 129])
SHAPE = sized((2, 7, 1, 21), (32, 128, 16, 128))


def rule_inputs(tokens, dtype=HALF, shape=SHAPE):
    heads, width, groups, size = shape
    shapes = (groups, size), (groups, size), (heads, width), (heads,), (heads,)
    streams = [random(tokens, *it, dtype=dtype) for it in shapes]
    return [*streams, random(heads), random(heads) - 3]


@dtypes
@pytest.mark.parametrize("shape", sized([SHAPE], [SHAPE, (6, 128, 2, 128), (3, 9, 1, 21)]))
def test_delta_rule(dtype, shape):
    inputs, (heads, width, _, size) = rule_inputs(sum(LENGTHS), dtype, shape), shape
    result = gpu.delta_rule(*inputs, packed(LENGTHS, DEVICE), None)
    formula = recurrent.each_sequence(recurrent.delta_formula, LENGTHS, 5)
    checks.assert_close(result, formula(*doubles(inputs)))
    state = torch.empty(8, 2, heads, width, size, device=DEVICE)[:, 1]

    def misaligned_rule(*given):
        return gpu.delta_rule(*map(misaligned, given[:5]), *inputs[5:], *given[5:])

    checks.assert_same_bits(misaligned_rule(*inputs[:5], packed(LENGTHS, DEVICE), None), result)
    recurrent.assert_any_schedule_gives_the_same_bits(
        misaligned_rule, inputs[:5], LENGTHS, state, 0
    )


def test_the_gradients():
    lengths = sized([135], LENGTHS)
    inputs = rule_inputs(sum(lengths), shape=sized((2, 35, 1, 9), SHAPE))
    inputs[1] += 1  # Keys that overlap, as they do after the convolution's SiLU.
    assert_gradients(gpu.delta_rule_backward, recurrent.delta_formula, inputs, 5, lengths, 4)


if not INTERPRETED:

    @dtypes
    def test_a_long_scan_has_the_bits_and_the_state_of_decode_steps(dtype):
        inputs, start = rule_inputs(21, dtype), random(2, 32, 128, 128, dtype=torch.float32)
        # Tokens past the end must keep a zero's sign.
        inputs[1][:, 0, 0], inputs[2][:, 0], start[:, 0, :, 0] = -0.0, 1000, -0.0
        inputs[4][:, 0] = -10
        whole, stepped = start.clone(), start.clone()
        batch, one = packed([18, 3], DEVICE, [1, 2]), packed([1], DEVICE, [1])
        assert suits(inputs[2], inputs[1], batch) and not suits(inputs[2][:1], inputs[1], one)
        result = gpu.delta_rule(*inputs, batch, whole)
        for at in range(18):
            step = gpu.delta_rule(
                *(it[at : at + 1] for it in inputs[:5]), *inputs[5:], one, stepped
            )
            checks.assert_same_bits(step[0], result[at])
        checks.assert_same_bits(whole, stepped)
        assert whole[1, 0, :, 0].signbit().all() and not whole[1, 0, :, 0].any()
        assert not result[18:].any()  # Its slot is outside the state.

    def test_a_prefill_among_decodes_has_the_bits_of_the_general_kernel(monkeypatch):
        inputs, batch = rule_inputs(sum(MIXED)), packed(MIXED, DEVICE)
        states = random(len(MIXED), 32, 128, 128, dtype=torch.float32).repeat(2, 1, 1, 1, 1)
        assert suits(inputs[2], inputs[1], batch)
        result = gpu.delta_rule(*inputs, batch, states[0])
        monkeypatch.setattr(import_module(f"{gpu.__name__}.delta_rule"), "suits", lambda *_: False)
        checks.assert_same_bits(result, gpu.delta_rule(*inputs, batch, states[1]))
        checks.assert_same_bits(*states)

    def test_decode_steps_replay_from_a_cuda_graph():
        inputs, batch = rule_inputs(64), packed([1, 1, 1], DEVICE, [2, -1, 0])
        eager, captured = torch.zeros(2, 3, 32, 128, 128, device=DEVICE)
        expected = [gpu.delta_rule(*inputs, batch, eager) for _ in range(3)][-1]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = gpu.delta_rule(*inputs, batch, captured)
        for _ in range(3):
            graph.replay()
        checks.assert_same_bits(result, expected)
        checks.assert_same_bits(captured, eager)
