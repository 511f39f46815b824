from functools import partial

import pytest

from harnesses.kernels import gated_rms_norm
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.recurrent import norm_formula

SETTINGS = {"eps": 0.1, "groups": 3}
operator = partial(gated_rms_norm, **SETTINGS)


@pytest.fixture(params=[7, 531])
def inputs(request, randn):
    width = 3 * request.param
    return randn(70, width), randn(70, width), randn(width)


def test_rows_are_independent(inputs):
    checks.assert_rows_independent(partial(operator, weight=inputs[2]), *inputs[:2])


def test_matches_float64(inputs):
    checks.assert_matches_float64(operator, partial(norm_formula, **SETTINGS), *inputs)


def test_a_gate_after_the_norm_matches_float64_row_by_row(inputs):
    after, formula = partial(operator, gate_after=True), partial(norm_formula, **SETTINGS)
    checks.assert_matches_float64(after, partial(formula, gate_after=True), *inputs)
    checks.assert_rows_independent(partial(after, weight=inputs[2]), *inputs[:2])


def test_layout_is_ignored(inputs):
    checks.assert_layout_ignored(operator, *inputs)


def test_a_group_needs_no_other(inputs):
    last = gated_rms_norm(*(tensor.chunk(3, -1)[2] for tensor in inputs), 0.1)
    checks.assert_same_bits(last, operator(*inputs).chunk(3, -1)[2])
