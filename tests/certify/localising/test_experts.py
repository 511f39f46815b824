"""`explain` names the operators that only some MoE layers have."""

import pytest
import torch

from harnesses import kernels
from tests.certify.localising.test_localise import explain, place


def one_gate_rounded_twice(x, gate):
    if gate.shape[1] > 1:
        return kernels.sigmoid_gate(x, gate)
    return x * kernels.sigmoid_gate(torch.ones_like(gate), gate)


def weighted_afterwards(gate, up, probs=None, limit=7.0):
    return (kernels.clamped_swiglu(gate, up, None, limit) * probs[:, None]).to(gate.dtype)


def combined_in_the_dtype(outputs):
    return sum(outputs.unbind(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layers", "layer", "operator", "fault"),
    [
        ("tiny-deltanet", 2, 0, "sigmoid_gate", "one_gate_rounded_twice"),
        ("tiny-gpt-oss", 2, 0, "clamped_swiglu", "weighted_afterwards"),
        ("tiny-latent-experts", 3, 2, "combine", "combined_in_the_dtype"),
    ],
)
def test_the_operator_is_named(tmp_path, model, layers, layer, operator, fault):
    replaced = f"training.kernels.{operator}={__name__}:{fault}"
    report = explain(tmp_path, replaced, f"model.layers={layers}", model=model)
    assert place(report) == (layer, operator, [])
    assert report.divergence.fused == []
