"""The blocks of Gemma 3, GPT-OSS, DeepSeek-V3, Qwen3.5 and latent experts, in a job's own model."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from certify.families import presets
from harnesses import is_invariant
from harnesses.transformers import make_invariant, merged_weights
from tests import checkpoints
from tests.harnesses.kernels.checks import assert_same_bits

slow = pytest.mark.slow
SMALL = {"hidden_size": 72, "vocab_size": 311, "initializer_range": 0.1, "pad_token_id": 0}
TWO = {"num_hidden_layers": 2, "max_position_embeddings": 8192}
WINDOWS = TWO | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = TWO | {"layer_types": ["linear_attention", "full_attention"]}
# Each one's preset, and what it changes there.
MODELS = {
    "latent-experts": ("tiny-latent-experts", {"hybrid_override_pattern": "M*E"}),
    "gemma": ("tiny-gemma", WINDOWS),
    "gpt-oss": ("tiny-gpt-oss", WINDOWS | {"initializer_range": 0.25}),  # It reaches the clamp.
    "deepseek": ("tiny-mla", TWO),
    "qwen3.5": ("tiny-deltanet", DELTA),
    "moonlight": ("tiny-mla", TWO | {"q_lora_rank": None, "rope_interleave": False}),
    "qwen3.5-dense": ("tiny-deltanet-dense", DELTA),
}
VARIANTS = "moonlight", "qwen3.5-dense"
EACH = pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[slow] * (it in VARIANTS)) for it in MODELS]
)
IDS = torch.arange(3, 43).view(2, 20)


def build(name):
    preset, changes = MODELS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy(presets()[preset]) | SMALL | changes)
    model = AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 or key.endswith("bias"):
            tensor += 0.1 * torch.randn_like(tensor) + 3 * key.endswith("mixer.dt_bias")
    return model


def assert_same_gradients(model, stock):
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if theirs.requires_grad:
            assert theirs.grad.any(), name
            assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-6, name


def assert_decodes_as(model, scorer):
    mask = (torch.arange(20) >= torch.tensor([[0], [14]])).long()
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    made = model.generate(
        IDS.to(model.device), attention_mask=mask.to(model.device), max_new_tokens=6, **options
    )
    for row, start in enumerate((0, 14)):
        scored = scorer(made.sequences[row : row + 1, start:-1], use_cache=False).logits[0, -6:]
        assert_same_bits(torch.stack(made.logits)[:, row], scored.float())


@EACH
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_is_close_to_stock_and_decodes_with_the_bits_of_prefill(name, device):
    stock, model, ids = build(name).to(device), build(name).to(device), IDS.to(device)
    make_invariant(model)
    ours, theirs = (it(ids, labels=ids, use_cache=False) for it in (model, stock))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=0)
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(model, stock)

    assert_decodes_as(model.bfloat16().eval(), model)
    assert is_invariant(model)


@slow
@EACH
def test_float32_weights_under_autocast_have_the_bits_of_bf16_ones(name):
    wide, narrow = build(name), build(name)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.bfloat16()
    make_invariant(wide), make_invariant(narrow)
    with torch.autocast("cpu", torch.bfloat16):
        logits = wide(IDS, use_cache=False).logits
    assert_same_bits(logits, narrow(IDS, use_cache=False).logits)


@slow
@EACH
def test_recomputed_layers_give_the_same_gradients(name):
    plain, recomputing = build(name), build(name)
    recomputing.gradient_checkpointing_enable({"use_reentrant": False})
    for model in plain, recomputing:
        make_invariant(model)
        model.train()(IDS, labels=IDS, use_cache=False).loss.backward()
    assert_same_gradients(recomputing, plain)


@slow
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("deepseek", None),
        ("qwen3.5", None),
        ("gpt-oss", ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
def test_adapters_act_as_pefts_own_and_merge_to_the_same_bits(name, parameters):
    from peft import LoraConfig, get_peft_model

    def adapted():
        targets = {"target_modules": "all-linear", "target_parameters": parameters}
        return get_peft_model(build(name), LoraConfig(r=4, init_lora_weights=False, **targets))

    stock, model = adapted(), adapted()
    make_invariant(model)
    ours, theirs = (it(IDS, labels=IDS, use_cache=False) for it in (model, stock))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=0)
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(model, stock)

    merged = build(name)
    make_invariant(merged)
    views = dict(merged_weights(merged, torch.float32, IDS.device))
    for key, tensor in merged_weights(model, torch.float32, IDS.device):
        views.pop(key).copy_(tensor)
    assert not views
    assert_same_bits(merged(IDS, use_cache=False).logits, ours.logits)


@slow
def test_norms_that_the_loader_widens_beside_fp16_take_the_models_dtype(tmp_path):
    (plain := build("gpt-oss")).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float16")
    assert loaded.model.norm.weight.dtype == torch.float32
    make_invariant(loaded), make_invariant(plain.half())
    assert_same_bits(loaded(IDS).logits, plain(IDS).logits)


def test_another_familys_module_is_refused():
    model = build("deepseek")
    model.model.layers[0].mlp = build("gemma").model.layers[0].mlp
    with pytest.raises(ValueError, match=r"layers\.0\.mlp is a .*Gemma3MLP, which"):
        make_invariant(model)


def test_a_kernel_that_takes_a_whole_moe_layers_place_is_not_missed():
    model = build("gpt-oss")
    make_invariant(model)
    model.model.layers[1].mlp.forward = lambda x: (x, None)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp does not run the invariant kernels"):
        model(IDS)


def test_the_positions_of_an_image_are_refused():
    model, positions = build("qwen3.5-dense"), torch.arange(20).repeat(4, 2, 1)
    make_invariant(model)
    assert_same_bits(model(IDS, position_ids=positions).logits, model(IDS).logits)
    positions[2, :, 5:9] = 5
    with pytest.raises(ValueError, match="covers text alone"):
        model(IDS, position_ids=positions)


@slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5_moe"])
def test_a_multimodal_class_has_the_bits_of_its_text_model_and_refuses_images(tmp_path, kind):
    model = checkpoints.save(kind, tmp_path).eval()
    text = AutoModelForCausalLM.from_config(copy.deepcopy(model.config.text_config)).bfloat16()
    text.model.load_state_dict(model.model.language_model.state_dict())
    text.lm_head.load_state_dict(model.lm_head.state_dict())
    make_invariant(model), make_invariant(text)
    assert is_invariant(model)
    assert_decodes_as(model, text)
    marks = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
    assert_same_bits(model(IDS, **{marks: IDS * 0}).logits, text(IDS).logits)
    for image in {"pixel_values": torch.zeros(1, 3, 16, 16)}, {marks: IDS % 2}:
        with pytest.raises(ValueError, match="covers text alone"):
            model(IDS, **image)
