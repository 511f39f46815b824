"""PEFT's LoRA in a user's job: the trainer has the bits of the weights that generation gets."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from harnesses import is_invariant, kernels
from harnesses.transformers import make_invariant, merged_weights, model_logprobs
from harnesses.transformers.loading import checkpoint_views
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.transformers.test_own_job import TOKENS, build, in_bf16, invariant, logits

CPU = torch.device("cpu")


def adapted(kind, **options):
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    return get_peft_model(build(kind), LoraConfig(**{"init_lora_weights": False} | options))


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_a_plain_model_with_the_merged_weights_has_the_trainers_bits(kind):
    trainer, generator = invariant(adapted(kind)), in_bf16(kind)
    before, base = copy.deepcopy(trainer.state_dict()), logits(generator)
    views, sent = checkpoint_views(generator), dict(merged_weights(trainer, torch.bfloat16, CPU))
    assert sent.keys() == views.keys()
    for name, view in views.items():
        view.copy_(sent[name])
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(logits(trainer), logits(generator))
        assert not torch.equal(logits(trainer), base)
        with trainer.disable_adapter():
            assert_same_bits(logits(trainer), base)
    assert is_invariant(trainer)
    for name, tensor in trainer.state_dict().items():
        assert_same_bits(tensor, before[name])


def test_untrained_adapters_change_no_bit_of_a_weight():
    model = adapted("qwen3_moe", init_lora_weights=True)
    for name, parameter in model.named_parameters():
        if ".lora_" not in name:
            parameter.data[..., 0] = -0.0
    for _, weight in merged_weights(invariant(model), torch.bfloat16, CPU):
        assert weight[..., 0].signbit().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_dropout": 0.05}, "lora_dropout"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "lm_head is a .*ModulesToSaveWrapper"),
        ({"target_modules": ["embed_tokens"]}, r"embed_tokens is a .*lora\.layer\.Embedding"),
    ],
    ids=str,
)
def test_what_a_merged_weight_cannot_express_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_invariant(adapted("qwen3", **options))


def test_adapters_that_come_later_need_the_call_again():
    model = get_peft_model(invariant(build("qwen3")), LoraConfig(target_modules=["v_proj"]))
    with pytest.raises(ValueError, match="v_proj does not run the invariant kernels"):
        logits(model)
    assert_same_bits(logits(invariant(model)), logits(invariant(build("qwen3"))))


@pytest.mark.parametrize("kind", ["qwen3", "granitemoe"])
def test_the_fused_head_has_the_bits_and_gradients_of_the_logits(kind):
    model, tokens = invariant(adapted(kind, target_modules=["o_proj"])), TOKENS[:, -5:] + 1
    with torch.autocast("cpu", torch.bfloat16):
        found = model_logprobs(model, tokens, {"input_ids": TOKENS}, temperature=0.7, chunk=3)[0]
        expected = kernels.logprobs(logits(model)[:, -5:].flatten(0, 1), tokens.flatten(), 0.7)
    assert_same_bits(found.flatten(), expected)
    trained = [it for it in model.parameters() if it.requires_grad]
    gradients = (torch.autograd.grad(it.sum(), trained) for it in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() <= 0.02 * theirs.norm() and theirs.any()
