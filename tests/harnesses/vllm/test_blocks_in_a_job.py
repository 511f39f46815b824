"""The plugin gives a job's own engine a trainer's bits, on each kind of block."""

import json
from itertools import chain

import pytest
import torch
from transformers import AutoModelForCausalLM

from certify.core.errors import UsageError
from harnesses import is_invariant, kernels
from harnesses.frameworks.parity import evidence
from harnesses.transformers import make_invariant
from harnesses.vllm import inspection
from tests import checkpoints
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.vllm.forked import apart
from tests.harnesses.vllm.test_own_job import PROMPT, start

pytestmark = pytest.mark.slow
SMALL = {"max_model_len": 64, "max_num_seqs": 4, "enable_prefix_caching": False}


def generate(folder, given=None, **options):
    """Tokens, their logprobs, whether the engine is invariant, and what it makes of `given`."""
    from vllm import SamplingParams

    llm = start(folder, "1", **SMALL, **options)
    llm.collective_rpc("reload_weights")  # As a job does after a sleep.
    params = SamplingParams(max_tokens=6, logprobs=0, ignore_eos=True, detokenize=False)
    output = llm.generate({"prompt_token_ids": PROMPT}, params)[0].outputs[0]
    logprobs = [row[it].logprob for row, it in zip(output.logprobs, output.token_ids, strict=True)]
    why = given and llm.collective_rpc(inspection.EXPLAIN, args=(given,))[0]
    return list(output.token_ids), logprobs, is_invariant(llm), why


def trainer(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    make_invariant(model)
    return model


def assert_the_trainers_bits(model, tokens, logprobs):
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].detach()
    assert_same_bits(torch.tensor(logprobs), kernels.logprobs(logits, torch.tensor(tokens)))


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
def test_a_text_model_has_the_trainers_bits_and_weights(tmp_path, kind):
    checkpoints.save(kind, tmp_path)
    model = trainer(tmp_path)
    weights = dict(chain(model.named_parameters(), model.named_buffers()))
    weights = {name: it for name, it in weights.items() if name in model.state_dict()}
    given = evidence(model, torch.tensor(PROMPT), weights.items(), torch.bfloat16)
    tokens, logprobs, invariant, why = apart(generate, tmp_path, given)
    assert_the_trainers_bits(model, tokens, logprobs)
    assert invariant and "first operator" not in why
    assert f" {len(json.loads(given)['weights'])} tensors are equal on both sides" in why


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5_moe"])
def test_a_multimodal_checkpoint_runs_as_its_text_model_alone(tmp_path, kind):
    whole = checkpoints.save(kind, tmp_path / "whole")
    text = AutoModelForCausalLM.from_config(whole.config.text_config, dtype=torch.bfloat16)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    make_invariant(text)
    tokens, logprobs, invariant, _ = apart(generate, tmp_path / "whole", language_model_only=True)
    assert invariant
    assert_the_trainers_bits(text, tokens, logprobs)
    with pytest.raises(UsageError, match="set language_model_only"):
        apart(generate, tmp_path / "whole")
