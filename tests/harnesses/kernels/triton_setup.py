"""What the tests of the Triton kernels share: their device, inputs and assertions.

On a GPU they run at real models' shapes. test_triton_offline.py runs them at small shapes in
Triton's interpreter.
"""

import itertools
import math
import os

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from harnesses.kernels import AttentionBatch
from tests.harnesses.kernels.checks import assert_same_bits

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]

DEVICE = "cpu" if INTERPRETED else "cuda"
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter rounds bf16 wrongly
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 3e-6, torch.float64: 1e-13}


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


def assert_right(result, reference, slack=1):
    error = float((result.double() - reference).norm() / reference.norm())
    assert error < slack * TOLERANCE[result.dtype], f"the relative error is {error:.3g}"


def assert_rows_independent(operator, x, *per_row):
    """Slices of the rows, a misaligned copy and no rows at all agree with the whole batch."""
    whole = operator(x, *per_row)
    for rows in (slice(0, 0), slice(3, 4), slice(1, 6)):
        assert_same_bits(operator(x[rows], *(other[rows] for other in per_row)), whole[rows])
    assert_same_bits(operator(misaligned(x), *per_row), whole)
    return whole


def describe(counts, lengths, first_query=0, **where):
    return AttentionBatch(
        query_offsets=integers(itertools.accumulate(counts, initial=first_query)),
        key_lengths=integers(lengths),
        max_queries=max(counts),
        **where,
    )
