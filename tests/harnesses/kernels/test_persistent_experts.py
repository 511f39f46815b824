"""The experts' specialised kernel has the bits of the general ones, and compiles for Hopper."""

import itertools
import math
import re
from importlib import import_module

import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import gpu
from harnesses.kernels.gpu import persistent_experts
from harnesses.kernels.record import Draws
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.kernels.test_triton_offline import (  # noqa: F401
    HOPPER_SHARED_MEMORY,
    blank,
    compiled,
    indices,
)

COUNTS = [0, 1, 64, 65, 0, 127, 128, 129, 1200, 5000, 0]  # Of each expert's rows.
# The first weight's parts, biases, the clamp's limit, and whether gates and factors alternate.
KINDS = {
    "swiglu": (2, False, None, False),
    "squared_relu": (1, False, None, False),
    "biased": (2, True, 2.0, False),
    "interleaved": (2, True, 2.0, True),
}


def both_ways(monkeypatch, function):
    """The general kernels' result, and then the result without them."""
    with monkeypatch.context() as patch:
        patch.setattr(persistent_experts, "MOST_GENERAL_ROWS", math.inf)
        general = function()
    monkeypatch.delattr(import_module(f"{gpu.__name__}.experts"), "_first_product")
    monkeypatch.delattr(import_module(f"{gpu.__name__}.grouped_matmul"), "_grouped_matmul")
    return function(), general


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "depth", "columns", "biased"),
    [
        (torch.bfloat16, 2048, 1536, False),
        (torch.bfloat16, 64, 2880, True),
        (torch.float16, 192, 259, True),
    ],
)
def test_a_grouped_matmul_keeps_its_bits(monkeypatch, dtype, depth, columns, biased):
    draw, bounds = Draws(torch.device("cuda"), dtype), [0, *itertools.accumulate(COUNTS)]
    x, weight = draw.operands(bounds[-1] + 9000, len(COUNTS), columns, depth)
    x[bounds[-1] :] = math.nan
    offsets = torch.tensor(bounds, dtype=torch.int32, device="cuda")
    arguments = x, weight, offsets, draw.bias(*weight.shape[:2]) if biased else None
    result, general = both_ways(monkeypatch, lambda: gpu.grouped_matmul(*arguments))
    assert_same_bits(result, general)
    assert result[: bounds[-1] : 2].any(1).all() and not result[bounds[-1] :].any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_fused_experts_keep_their_bits(monkeypatch, kind):
    (parts, biased, *clamp), width, inner = KINDS[kind], 2880, 448
    draw, count = Draws(torch.device("cuda"), torch.bfloat16), len(COUNTS)
    owners = torch.arange(count + 2).repeat_interleave(torch.tensor([301, *COUNTS, 77]))
    ids = owners.cuda()[draw.uniform(len(owners)).argsort()].view(-1, 2)  # Ours start at 1.
    x, w1 = draw.operands(len(ids), count, parts * inner, width)
    w2 = draw.normal(count, width, inner, scale=inner**-0.5)
    biases = [draw.bias(*it.shape[:2]) if biased else None for it in (w1, w2)]
    arguments = x, ids, draw.uniform(*ids.shape), w1, w2, 1, None, *biases, *clamp
    result, general = both_ways(monkeypatch, lambda: gpu.experts(*arguments))
    assert_same_bits(result, general)
    assert torch.equal(result[::2].any(2), ((ids >= 1) & (ids <= count))[::2])


@pytest.mark.parametrize(
    "kind", ["swiglu", *(pytest.param(it, marks=pytest.mark.slow) for it in list(KINDS)[1:])]
)
def test_it_compiles_to_the_promised_arithmetic(request, monkeypatch, kind):
    kernels, (parts, biased, *clamp) = request.getfixturevalue("compiled"), KINDS[kind]
    monkeypatch.setattr(persistent_experts, "on_hopper", lambda _: True)
    weights = blank(4, parts * 256, 512), blank(4, 512, 256)
    biases = [blank(*it.shape[:2]) if biased else None for it in weights]
    routed = blank(1024, 512), indices(1024, 2), blank(1024, 2, dtype=torch.float32)
    gpu.experts(*routed, *weights, 0, None, *biases, *clamp)
    assert [it.name for it in kernels[1:]] == ["_persistent_experts"] * 2
    for kernel in kernels[1:]:
        assert kernel.metadata.shared <= HOPPER_SHARED_MEMORY
        assert not re.search(r"div\.full|mma\.sync|\b(atom|red)\.", kernel.asm["ptx"])
        assert kernel.asm["sass"].count("STL") < 32  # Unpacked pieces spill over a hundred.
        order = " ".join(re.findall(r"HGMMA|DEPBAR\.LE gsb0, 0x\d", kernel.asm["sass"]))
        assert order.count("HGMMA " * 8 + "DEPBAR.LE gsb0, 0x1") == 2
