"""This environment's vLLM generates, with the model runner that it takes on a CPU."""

import asyncio
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from certify.core.errors import UsageError
from harnesses import is_invariant, kernels
from harnesses.limits.vllm import version
from harnesses.transformers import make_invariant
from harnesses.vllm import compat, plugin
from tests.faults.running import only
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.transformers.test_transformers import build
from tests.harnesses.vllm import inside, test_plugin
from tests.harnesses.vllm.forked import apart, run_forked
from tests.versions import common

pytestmark = pytest.mark.slow
TRUNCATED = "sampling.temperature=0.7", "sampling.top_k=40", "sampling.top_p=0.9"
# The temperature, top-k and top-p of requests that share a batch.
SAMPLINGS = (0.7, 20, 0.9), (1.0, 0, 1.0), (1.3, 0, 0.8), (0, 0, 1.0)
PROMPT = list(range(20, 60))
LACKING = {
    ("0.24.0", "tiny-gpt-oss"): "cannot load this model's experts in BF16",
    ("0.24.0", "tiny-deltanet"): "has no Qwen3_5MoeForCausalLM",
    ("0.26.0", "tiny-deltanet"): "has no Qwen3_5MoeForCausalLM",
}


def run(folder, *overrides, model):
    return run_forked(folder / "run", *overrides, model=model, trainer="transformers")


@common.MODELS
def test_a_step_certifies(tmp_path, model, layers):
    mode = "processed_logprobs" if model == "tiny-dense" else "raw_logprobs"
    settings = layers, "steps=1", *TRUNCATED, f"generation.options.logprobs_mode={mode}"
    common.assert_certified_through_a_step(run(tmp_path, *settings, model=model))


@pytest.mark.parametrize("model", ["tiny-gemma", "tiny-gpt-oss", "tiny-mla", "tiny-deltanet"])
def test_each_kind_of_block_certifies_through_a_step(tmp_path, model):
    settings = "model.layers=2", "steps=1"
    if message := LACKING.get((version(), model)):
        with pytest.raises(UsageError, match=message):
            run(tmp_path, *settings, model=model)
    else:
        common.assert_certified_through_a_step(run(tmp_path, *settings, model=model))


@pytest.mark.parametrize(("model", "layers"), [("tiny-moe", 1), ("tiny-hybrid", 3)])
def test_its_schedules_happen_and_certify(tmp_path, model, layers):
    names = "arrivals", "off-grid-chunks", "preemption", "stopping"
    if model == "tiny-moe":
        names += "cold-cache", "warm-cache", "prompt-logprobs"
    with only(*names):
        report = run(tmp_path, "suite=standard", f"model.layers={layers}", model=model)
    common.assert_certified(report)
    assert {scenario.name for scenario in report.scenarios} >= set(names)


@pytest.mark.parametrize("layout", ["{tp: 2, ep: 2}", "{pp: 2}"])
def test_two_ranks_certify(tmp_path, layout):
    report = run(tmp_path, f"generation.layout={layout}", "model.layers=2", model="tiny-moe")
    common.assert_certified(report)


@pytest.mark.parametrize("model", ["tiny-dense", "tiny-moe"])
def test_stock_fails(tmp_path, model):
    common.assert_failed(run(tmp_path, *common.STOCK, model=model))


@pytest.mark.skipif(version() not in ("0.24.0", "0.26.0"), reason="this release shows its routes")
def test_a_replay_of_routes_that_stock_hides_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no choice to replay"):
        run(tmp_path, *common.STOCK, "router_replay=true", model="tiny-moe")


def test_the_variable_alone_decides_a_jobs_prompt_logprobs(tmp_path):
    build("qwen3").bfloat16().save_pretrained(tmp_path)
    model, tokens = build("qwen3").bfloat16(), PROMPT
    make_invariant(model)
    logits = model(torch.tensor([tokens])).logits[0, :-1].detach()
    expected = kernels.logprobs(logits, torch.tensor(tokens[1:])).numpy()
    (on,), (off,) = (apart(inside.ordinary_job, tmp_path, [tokens], it) for it in "10")
    assert test_plugin.same_bits(on, expected) and not test_plugin.same_bits(off, expected)


def sample_as_a_server_does(folder):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    async def sample(engine, index, temperature, top_k, top_p):
        limits = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        params = SamplingParams(max_tokens=6, logprobs=2, ignore_eos=True, **limits)
        outputs = engine.generate({"prompt_token_ids": PROMPT}, params, str(index))
        output = [it async for it in outputs][-1].outputs[0]
        entries = [{token: it.logprob for token, it in row.items()} for row in output.logprobs]
        return list(output.token_ids), entries

    async def main():
        options = {"skip_tokenizer_init": True, "logprobs_mode": "processed_logprobs"}
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(str(folder), **options))
        try:
            requests = (sample(engine, index, *it) for index, it in enumerate(SAMPLINGS))
            return await is_invariant(engine), await asyncio.gather(*requests)
        finally:
            engine.shutdown()

    os.environ.update({plugin.INVARIANT: "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    compat.inspect_models_in_process()
    return asyncio.run(main())


def test_a_jobs_own_engine_samples_with_the_trainers_bits(tmp_path):
    model = build("qwen3_moe").bfloat16()
    model.save_pretrained(tmp_path)
    make_invariant(model)
    invariant, results = apart(sample_as_a_server_does, tmp_path)
    assert invariant
    for (temperature, top_k, top_p), (tokens, entries) in zip(SAMPLINGS, results, strict=True):
        logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].detach()
        for row, entry in zip(logits, entries, strict=True):
            rows, limits = row.expand(len(entry), -1), (temperature or 1, top_k or None, top_p)
            expected = kernels.logprobs(rows, torch.tensor([*entry]), *limits)
            assert_same_bits(torch.tensor([*entry.values()]), expected)


def test_vllm_serve_returns_the_trainers_bits(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(test_plugin.SMOL, dtype=torch.bfloat16)
    make_invariant(model)
    with test_plugin.vllm_serve(test_plugin.SMOL, tmp_path / "serve.log") as complete:
        wanted = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        (choice,) = complete(prompt=PROMPT, **wanted)
    tokens = choice["token_ids"]
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].detach()
    expected = kernels.logprobs(logits, torch.tensor(tokens))
    assert_same_bits(torch.tensor(choice["logprobs"]["token_logprobs"]), expected)
