"""What the tests run inside the process that has vLLM."""

import os
from dataclasses import replace

import torch

from certify.families import presets
from certify.loading import load_config
from certify.protocol import Job, Model, Sampling, Setup
from harnesses.kernels import rms_norm
from harnesses.vllm import VllmHarness, compat, plugin


def setup(role, model, *overrides):
    settings = [f"model.name={model.name}", "generation.engine=vllm", "device=cpu", *overrides]
    return Setup(load_config(None, settings), role, model)


def open_harness(*overrides, model="tiny-dense", **changes):
    if isinstance(model, str):
        model = Model(model, presets()[model] | changes, None, 0)
    return VllmHarness(setup("generation", model, *overrides), lambda _: None)


def capabilities(*overrides, **changes):
    return open_harness(*overrides, **changes).capabilities


def generate(requests, *schedules):
    """The outcome of the same requests under each schedule, and the row keys of its passes."""
    harness, results, keys = open_harness("suite=standard"), [], []
    harness.load()
    harness.listeners.append(lambda launch, rows: keys.append(rows))
    for schedule in schedules:
        outcome = harness.generate(Job(requests, Sampling(), schedule))
        results.append((outcome, keys.copy()))
        keys.clear()
    return results


def generate_and_digest(model, requests, schedule):
    harness = open_harness(model=model)
    harness.load()
    return harness.generate(Job(requests, Sampling(), schedule)), harness.weight_digests()


def reductions_with_a_mean_in(path, job):
    def mean(module, inputs):
        inputs[1].float().mean()

    harness = open_harness()
    harness.load()
    harness.network.get_submodule(path).register_forward_pre_hook(mean)
    harness.generate(job)
    return harness.facts().uncovered_reductions


def generate_around_a_refit(job, name):
    """Outcomes with a warm cache before and after doubling one tensor, and a cold one after."""
    harness = open_harness(model="tiny-moe")
    harness.load()
    warm = replace(job, schedule=replace(job.schedule, warm=True))
    harness.generate(job)
    before, digests = harness.generate(warm), harness.weight_digests()
    harness.write_weight(name, 2 * harness.read_weight(name))
    harness.weights_changed()
    changed = [key for key, value in harness.weight_digests().items() if value != digests[key]]
    return changed, before, harness.generate(warm), harness.generate(job)


def norm_that_changes_at_eight_rows(x, weight, eps):
    if len(x) < 8:
        return rms_norm(x, weight, eps)
    return rms_norm(x, torch.ones_like(weight), eps) * weight


def ordinary_job(folder, sequences, variable):
    """What a job that knows nothing of certify gets from vLLM for each token but the first."""
    from vllm import LLM, SamplingParams

    os.environ.update({plugin.INVARIANT: variable, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    compat.inspect_models_in_process()
    llm = LLM(str(folder), skip_tokenizer_init=True, kv_cache_memory_bytes=2**22)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": tokens} for tokens in sequences], params)
    return [
        [
            entry[token].logprob
            for entry, token in zip(it.prompt_logprobs[1:], tokens[1:], strict=True)
        ]
        for it, tokens in zip(outputs, sequences, strict=True)
    ]
