"""An ordinary vLLM job with the plugin: what it returns, and what `is_invariant` says of it."""

import asyncio
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harnesses import is_invariant, kernels
from harnesses.transformers import make_invariant
from harnesses.vllm import compat, plugin
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.transformers.test_own_job import KINDS, build
from tests.harnesses.vllm.forked import apart

PROMPT = list(range(20, 60))
ENGINE = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**22}


def start(folder, variable, multiprocessing="0", **options):
    from vllm import LLM

    os.environ.update(
        {plugin.INVARIANT: variable, "VLLM_ENABLE_V1_MULTIPROCESSING": multiprocessing}
    )
    compat.inspect_models_in_process()
    return LLM(str(folder), **ENGINE, **options)


def scoring(tokens):
    from vllm import SamplingParams

    return SamplingParams(max_tokens=1, detokenize=False, prompt_logprob_token_ids=tokens)


def on_the_gpu_runner(logits, tokens):
    """vLLM's own worker for a GPU's prompt logprobs, given the logits of one prefill."""
    from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

    worker, length = PromptLogprobsWorker(1, logits.device), np.array([len(logits)])
    worker.add_request("only", 0, scoring(tokens))
    zero = np.array([0])
    batch = SimpleNamespace(
        req_ids=["only"],
        idx_mapping_np=zero,
        num_computed_prefill_tokens_np=zero,
        query_start_loc_np=zero,
        num_scheduled_tokens=length,
        prefill_len_np=length,
    )
    return worker.compute_prompt_token_id_logprobs(lambda it: it, logits, batch, length)["only"]


def with_the_plugin(folder, logits, tokens):
    # As on a GPU, where the worker has imported it before any model loads.
    import vllm.v1.worker.gpu.sample.prompt_logprob  # noqa: F401

    llm = start(folder, "1")
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, scoring(tokens))
    scores = [np.array(output.prompt_token_id_logprobs), on_the_gpu_runner(logits, tokens).numpy()]
    answers = [is_invariant(llm), is_invariant(llm.llm_engine)]
    llm.apply_model(lambda model: delattr(model.model.norm, "forward"))
    return scores, [*answers, is_invariant(llm)]


@pytest.fixture
def folder(tmp_path):
    build("qwen3").bfloat16().save_pretrained(tmp_path)
    return tmp_path


def test_prompt_logprobs_have_the_trainers_bits_and_the_engine_says_so(folder):
    model, tokens = build("qwen3").bfloat16(), np.array([[it, 7] for it in PROMPT[1:]])
    make_invariant(model)
    logits = model(torch.tensor([PROMPT])).logits[0].detach()
    expected = torch.stack([kernels.logprobs(logits[:-1], it) for it in torch.tensor(tokens).T], 1)
    scores, answers = apart(with_the_plugin, folder, logits, tokens)
    for found in scores:
        assert_same_bits(torch.tensor(found), expected)
    assert answers == [True, True, False]


def ask(*arguments, **options):
    llm = start(*arguments, **options)
    try:
        return is_invariant(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()


def ask_asynchronously(folder):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def main():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(str(folder), **ENGINE))
        try:
            answer = is_invariant(engine)
            with pytest.raises(TypeError, match="await"):
                bool(answer)
            return await answer
        finally:
            engine.shutdown()

    os.environ.update({plugin.INVARIANT: "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    compat.inspect_models_in_process()
    return asyncio.run(main())


def test_an_engine_without_the_variable_is_not_invariant(folder):
    assert apart(ask, folder, "0", "0") is False


@pytest.mark.slow
@pytest.mark.parametrize("kind", [it for it in KINDS if it != "qwen3"])
def test_every_family_is_found_invariant(tmp_path, kind):
    build(kind).bfloat16().save_pretrained(tmp_path)
    hybrid = {"enable_prefix_caching": False, "max_model_len": 64} if kind == "hybrid" else {}
    assert apart(ask, tmp_path, "1", "0", **hybrid) is True


@pytest.mark.slow
def test_an_engine_in_another_process_answers_too(folder):
    assert apart(ask, folder, "1", "1") is True
    assert apart(ask_asynchronously, folder) is True
