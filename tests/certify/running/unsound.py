"""Kernels and engines that each break one rule of a sound verdict, and nothing else."""

from dataclasses import replace

import numpy as np
import torch

from certify.protocol import Outcome, Schedule
from harnesses import kernels
from harnesses.transformers import TransformersHarness


def same_linear(x, weight, bias=None):
    return kernels.linear(x, weight, bias)


def reversed_linear(x, weight, bias=None):
    """Right, and invariant, in another order of summation."""
    return kernels.linear(x.flip(1), weight.flip(1), bias)


def linear_apart_from_small_batches(x, weight, bias=None):
    return (reversed_linear if len(x) <= 2 else kernels.linear)(x, weight, bias)


def norm_without_weight(x, weight, eps):
    return kernels.rms_norm(x, torch.ones_like(weight), eps)


def nan_norm(x, weight, eps):
    return torch.full_like(x, torch.nan)


def logprobs_one_ulp_off(logits, tokens, *processing):
    values = kernels.logprobs(logits, tokens, *processing).detach()
    values[0] = values[0].nextafter(torch.tensor(0.0))
    return values


def logprobs_without_temperature(logits, tokens, *processing):
    return kernels.logprobs(logits, tokens)


def logprobs_of_the_best_token_only(logits, tokens, temperature=1.0, top_k=None, top_p=1.0):
    return kernels.logprobs(logits, tokens, temperature, top_k and 1, top_p)


class DeafToControl(TransformersHarness):
    def score(self, job):
        return super().score(replace(job, control=False))


class ConstantDigests(TransformersHarness):
    def generate(self, job):
        return self._blank(super().generate(job))

    def score(self, job):
        return self._blank(super().score(job))

    def _blank(self, outcome):
        for completion in outcome.completions:
            completion.digests[:] = 0
        return outcome


class OneLogitOff(TransformersHarness):
    """The least likely token's logit changes by too little to move any logprob."""

    def load(self):
        super().load()
        self.network.lm_head.register_forward_hook(self._nudge)

    def _nudge(self, module, inputs, logits):
        logits = logits.float()
        lowest = logits.min(-1, keepdim=True)
        return logits.scatter(
            -1, lowest.indices, lowest.values.detach().nextafter(-logits.new_ones(1) * 99)
        )


class NeverBatches(TransformersHarness):
    def generate(self, job):
        return super().generate(replace(job, schedule=Schedule(1)))


class CannotBatch(TransformersHarness):
    capabilities = replace(TransformersHarness.capabilities, features=frozenset())


class GeneratesByScoring(TransformersHarness):
    def generate(self, job):
        requests = [replace(it, forced=it.forced or (7,) * it.new_tokens) for it in job.requests]
        return self.score(replace(job, requests=requests))


class ScoresByDecoding(TransformersHarness):
    def score(self, job):
        return super().score(job) if job.control else self.generate(job)


class IgnoresForcedTokens(TransformersHarness):
    def generate(self, job):
        requests = [
            replace(it, forced=None, id=it.id + 100 * bool(it.forced)) for it in job.requests
        ]
        return super().generate(replace(job, requests=requests))


class CannotForce(TransformersHarness):
    capabilities = replace(TransformersHarness.capabilities, forcing=False)

    def generate(self, job):
        assert not any(request.forced for request in job.requests)
        return super().generate(job)


class CannotForceOrRepeat(CannotForce):
    jobs = 0

    def generate(self, job):
        self.jobs += 1
        return super().generate(
            replace(job, sampling=job.sampling.model_copy(update={"seed": self.jobs}))
        )


class DropsARequest(TransformersHarness):
    def score(self, job):
        outcome = super().score(job)
        return Outcome(outcome.completions[:-1], outcome.activity)


class DriftsWhenAlone(TransformersHarness):
    """On both sides alike, so that they always agree with each other."""

    def generate(self, job):
        return self._drift(job, super().generate(job))

    def score(self, job):
        return self._drift(job, super().score(job))

    def _drift(self, job, outcome):
        if job.schedule.batch_size == 1:
            for completion in outcome.completions:
                completion.logprobs.view(np.int32)[-1] += 1
        return outcome


class KeepsStockFinalNorm(TransformersHarness):
    """PyTorch's own mean happens to be invariant here, so the bits agree by luck."""

    def load(self):
        super().load()
        del self.network.model.norm.forward


class SkipsTheKernels(TransformersHarness):
    def facts(self):
        return replace(super().facts(), kernel_calls={})
