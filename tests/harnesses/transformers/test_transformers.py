"""Each architecture, from a checkpoint that Transformers itself wrote."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from certify.core.errors import UsageError
from harnesses.transformers import make_invariant
from tests.inline import run_inline

SHAPE = {
    "vocab_size": 311,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
    "initializer_range": 0.1,
}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ARCHITECTURES = {
    "llama": {
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 100, "rope_theta": 1e4},
    },
    "mistral": {"sliding_window": 13, "head_dim": 32},
    "mixtral": {"num_local_experts": 6},
    "glm4_moe": {
        "head_dim": 32,
        "attention_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
    },
    "qwen2": {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
    "granitemoe": {
        "num_local_experts": 6,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.3,
        "logits_scaling": 3.0,
    },
}


def build(kind, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE | ARCHITECTURES[kind] | changes)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_checkpoint_certifies_and_is_right(tmp_path, kind):
    """In float32, the streamed reference and Transformers' own loader must agree closely."""
    build(kind).save_pretrained(tmp_path / "model", max_shard_size="200KB")
    report = run_inline(tmp_path / "run", "precision.dtype=fp32", model=tmp_path / "model")
    assert report.verdict == "CERTIFIED", report.reasons
    assert 0 < report.accuracy[0].error < 1e-5


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_gradients_match_the_stock_model(kind):
    stock, invariant = build(kind), build(kind)
    make_invariant(invariant)
    ids = torch.arange(40).view(2, 20)
    for model in stock, invariant:
        model(ids, labels=ids).loss.backward()
    for ours, theirs in zip(invariant.parameters(), stock.parameters(), strict=True):
        assert theirs.grad.any()
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_packed_sequences_do_not_see_each_other():
    model = build("qwen3").bfloat16()
    make_invariant(model)
    ids, positions = torch.arange(30)[None], torch.cat([torch.arange(11), torch.arange(19)])[None]
    packed = model(ids, position_ids=positions, use_cache=False).logits[:, 11:]
    assert torch.equal(packed.view(torch.int16), model(ids[:, 11:]).logits.view(torch.int16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"partial_rotary_factor": 0.5}, "partial RoPE"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"intermediate_size": 72}, "shape"),
    ],
)
@pytest.mark.parametrize("accuracy", ["true", "false"])
def test_a_model_that_is_not_covered_is_refused(tmp_path, changes, message, accuracy):
    build("qwen3").save_pretrained(tmp_path / "model")
    file = tmp_path / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(UsageError, match=message):
        run_inline(tmp_path / "run", f"accuracy={accuracy}", model=tmp_path / "model")


def test_a_window_runs_under_stock(tmp_path):
    build("mistral").save_pretrained(tmp_path / "model")
    stock = "generation.stack=stock", "training.stack=stock", "precision.dtype=fp32"
    report = run_inline(tmp_path / "run", *stock, model=tmp_path / "model")
    assert report.verdict == "FAILED" and report.accuracy[0].error < 1e-5


def test_a_missing_tensor_is_not_filled_with_random_values(tmp_path):
    build("qwen3").save_pretrained(tmp_path / "model")
    tensors = load_file(tmp_path / "model/model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model/model.safetensors")
    with pytest.raises(UsageError, match=r"model\.norm\.weight"):
        run_inline(tmp_path / "run", "accuracy=false", model=tmp_path / "model")


def test_fewer_layers_are_listed_as_a_substitution(tmp_path):
    build("qwen3").save_pretrained(tmp_path / "model")
    report = run_inline(tmp_path / "run", "model.layers=1", model=tmp_path / "model")
    assert report.verdict == "CERTIFIED"
    assert "only the first 1 layers" in report.scope.substitutions
    training = report.sides["training"].kernel_calls
    assert training["attention"] == training["logprobs"]
