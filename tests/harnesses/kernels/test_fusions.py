import pytest
import torch

from harnesses import kernels
from harnesses.kernels import AttentionBatch, Kernels, fusions
from tests.harnesses.kernels.checks import assert_same_bits, int32


class Observed(Kernels):
    def call(self, *arguments):
        self.calls["observed"] += 1
        return super().call(*arguments)


@pytest.fixture(autouse=True)
def generating():
    with torch.no_grad():
        yield


@pytest.fixture
def cases(randn, device):
    """Each fusion's call, what its parts give in turn, and their names."""
    x, residual, gain = randn(5, 64), randn(5, 64), randn(64)
    q, k, v = randn(5, 8, 64).split([4, 2, 2], 1)
    where = int32([3, 0, 1, 8, 2], device), randn(9, 64, dtype=torch.float32)
    offsets = int32([0, 4], device)  # The last row is padding.
    batch = AttentionBatch(offsets, offsets.diff(), 4, key_offsets=offsets)

    def attend(stack):
        out = q.new_full(q.shape, torch.nan)
        fusions.attention_into(stack, out, q, k, v, batch, 0.1)
        return out

    return {
        "add": (
            lambda stack: torch.stack(fusions.add_rms_norm(stack, x, residual, gain, 1e-3)),
            torch.stack([kernels.rms_norm(x + residual, gain, 1e-3), x + residual]),
            ["rms_norm"],
        ),
        "rope": (
            lambda stack: fusions.rms_norm_rope(stack, q, gain, 1e-3, *where),
            kernels.rope(kernels.rms_norm(q.flatten(0, 1), gain, 1e-3).view(q.shape), *where),
            ["rms_norm", "rope"],
        ),
        "attention": (attend, kernels.attention(q, k, v, batch, 0.1), ["attention"]),
    }


each_fusion = pytest.mark.parametrize("name", ["add", "rope", "attention"])


@each_fusion
def test_a_fusion_has_the_bits_and_the_counts_of_its_parts(cases, name, device):
    call, expected, parts = cases[name]
    stack, entered = Kernels(), []
    for part in parts:
        entry = getattr(stack, part)
        setattr(stack, part, lambda *arguments, it=entry: entered.append(it) or it(*arguments))
    assert_same_bits(call(stack), expected)
    assert stack.calls == dict.fromkeys(parts, 1)
    assert len(entered) == (0 if device == "cuda" else len(parts))


@each_fusion
def test_a_replaced_or_observed_part_runs_on_its_own(cases, name):
    call, expected, parts = cases[name]
    observed = Observed()
    assert_same_bits(call(observed), expected)
    assert observed.calls["observed"] == len(parts)
    for part in parts:
        replaced = Kernels({part: lambda x, *_: torch.zeros_like(x)})
        assert not call(replaced)[0].any()


def test_a_residual_of_another_shape_is_refused(randn):
    with pytest.raises(ValueError, match=r"residual has shape \[1, 8\]"):
        fusions.add_rms_norm(Kernels(), randn(2, 8), randn(1, 8), randn(8), 1e-3)


def test_a_head_that_is_no_power_of_two_keeps_its_bits(randn, device):
    x, gain = randn(2, 3, 48), randn(48)
    where = int32([3, 0], device), randn(4, 48, dtype=torch.float32)
    expected = kernels.rope(kernels.rms_norm(x.flatten(0, 1), gain, 1e-3).view(x.shape), *where)
    assert_same_bits(fusions.rms_norm_rope(Kernels(), x, gain, 1e-3, *where), expected)
