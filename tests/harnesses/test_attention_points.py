"""`explain` and `certify kernels` inside gated and latent attention."""

import pytest
import torch

from certify.families import presets, read_spec
from harnesses import kernels
from harnesses.tracing.fused import unfuse
from tests.faults.running import only
from tests.inline import run_inline

LATENT = 64  # Of tiny-mla.


def nudged(result, applies):
    return result * 1.01 if applies else result


def attention(q, k, v, batch, scale, **options):
    return nudged(kernels.attention(q, k, v, batch, scale, **options), batch.max_queries == 1)


def absorbing(x, weight, offsets):
    return nudged(kernels.grouped_linear(x, weight, offsets), weight.shape[1] == LATENT)


def expanding(x, weight, offsets):
    return nudged(kernels.grouped_linear(x, weight, offsets), weight.shape[2] == LATENT)


def gate(x, gate):
    return nudged(kernels.sigmoid_gate(x, gate), gate.shape[1] > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "operator", "fault"),
    [
        ("tiny-mla", "attention", "attention"),
        ("tiny-mla", "grouped_linear", "absorbing"),
        ("tiny-mla", "grouped_linear", "expanding"),
        ("tiny-deltanet-dense", "attention", "attention"),
        ("tiny-deltanet-dense", "sigmoid_gate", "gate"),
        ("tiny-gpt-oss", "attention", "attention"),
    ],
)
def test_a_fault_is_traced_to_its_own_operator_and_probed(tmp_path, model, operator, fault):
    settings = f"generation.kernels.{operator}={__name__}:{fault}", "accuracy=false", "explain=true"
    with only("generation-vs-scoring"):
        found = run_inline(tmp_path / "run", *settings, model=model).divergence
    spec = read_spec(model, presets()[model])
    first = next(layer for layer in range(len(spec.layers)) if spec.attention_in(layer))
    assert (found.layer, found.operator, found.fused) == (first, operator, [])
    assert "generation's kernel does not give the built-in's bits on these inputs" in found.notes


def test_both_fused_layouts_give_the_same_queries_and_gates():
    spec = read_spec("gated", presets()["tiny-deltanet-dense"])
    block = spec.attention
    heads = {"q": block.heads, "attention_gate": block.heads} | dict.fromkeys("kv", block.kv_heads)
    parts = {name: torch.randn(3, count, block.head_size) for name, count in heads.items()}
    q, gates, k, v = parts.values()
    by_head = [torch.cat([q, gates], 2), k, v]
    layouts = {
        "qkv": torch.cat([it.flatten(1) for it in by_head], 1),
        "grouped_qkv": torch.cat([it.view(3, block.kv_heads, -1) for it in parts.values()], 2),
    }
    for name, fused in layouts.items():
        found = unfuse(spec, 1, name, fused.flatten(1))
        assert found.keys() == parts.keys()
        assert all(torch.equal(found[it].flatten(1), parts[it].flatten(1)) for it in parts)
