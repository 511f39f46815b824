"""Checkpoints that hold more than a BF16 text model: multimodal ones, and quantised ones."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from certify.core.errors import UsageError
from certify.core.schema import ModelChoice
from certify.families import presets
from certify.inputs.model import resolve_model
from harnesses.transformers.loading import load_model
from tests import checkpoints
from tests.inline import run_inline

BLOCK = 40, 56  # Neither divides a weight's size.


def load(folder, **choice):
    model = resolve_model(ModelChoice(name=str(folder), **choice))
    return load_model(model, torch.float32, torch.device("cpu"), lambda _: None)


def quantise(folder):
    """Rewrite a checkpoint in block FP8, and return the BF16 values that it now stands for."""
    stored = load_file(folder / "model.safetensors")
    values = dict(stored)
    for name, weight in values.items():
        if "proj" not in name or weight.dim() != 2:
            continue
        bands = [band.split(BLOCK[1], 1) for band in weight.float().split(BLOCK[0])]
        scales = torch.tensor([[it.abs().max() / 448 for it in band] for band in bands])
        spread = torch.kron(scales, torch.ones(BLOCK))[: len(weight), : weight.shape[1]]
        stored[name] = (weight.float() / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        values[name] = (stored[name].float() * spread).bfloat16()
    save_file(stored, folder / "model.safetensors")
    describe(folder, BLOCK)
    return values


def describe(folder, block):
    config = json.loads((folder / "config.json").read_text())
    fp8 = block and {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))


@pytest.mark.parametrize("kind", checkpoints.MULTIMODAL)
def test_a_text_model_gives_the_logits_that_the_whole_gives_on_text(tmp_path, kind):
    whole = type(checkpoints.save(kind, tmp_path)).from_pretrained(tmp_path, dtype=torch.float32)
    text, tokens = load(tmp_path), torch.arange(5, 35)[None]
    assert text.num_parameters() < whole.num_parameters()
    torch.testing.assert_close(text(tokens).logits, whole(tokens).logits)


def test_block_fp8_loads_as_its_bf16_values(tmp_path):
    fp8, plain = tmp_path / "fp8", tmp_path / "plain"
    for folder in fp8, plain:
        checkpoints.save("deepseek_v3", folder)
    before = load(plain).state_dict()
    save_file(quantise(fp8), plain / "model.safetensors")
    loaded = load(fp8).state_dict()
    torch.testing.assert_close(loaded, load(plain).state_dict(), rtol=0, atol=0)
    assert not all(torch.equal(loaded[name], before[name]) for name in before)


def test_mxfp4_experts_load_as_transformers_unpacks_them(tmp_path):
    checkpoints.save("gpt_oss", tmp_path)
    stored, expected = load_file(tmp_path / "model.safetensors"), {}
    for name in [it for it in stored if it.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 130, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float().cpu()
    save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load(tmp_path).state_dict()
    assert len(expected) == 4
    torch.testing.assert_close({name: loaded[name] for name in expected}, expected, rtol=0, atol=0)


def test_a_known_family_in_block_fp8_certifies_and_says_so(tmp_path):
    config = AutoConfig.for_model(**presets()["tiny-moe"] | {"num_hidden_layers": 1})
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / "model")
    quantise(tmp_path / "model")
    report = run_inline(tmp_path / "run", model=tmp_path / "model")
    assert report.verdict == "CERTIFIED"
    assert any("block FP8 weights load as BF16" in it for it in report.scope.substitutions)


@pytest.mark.parametrize(
    ("block", "message"), [(None, "is stored in FP8"), ((128, 128), "config.json implies")]
)
def test_fp8_that_the_config_does_not_describe_is_refused(tmp_path, block, message):
    checkpoints.save("deepseek_v3", tmp_path)
    quantise(tmp_path)
    describe(tmp_path, block)
    with pytest.raises(UsageError, match=message):
        load(tmp_path, layers=1)
