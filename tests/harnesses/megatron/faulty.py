"""Megatron with a mistake in it, and kernels that go wrong on one rank."""

import os
import signal
import time
from contextlib import nullcontext

import numpy as np
from megatron.core.inference.engines import DynamicInferenceEngine

from harnesses import kernels
from harnesses.megatron import MegatronHarness
from harnesses.megatron.compat import patched

STALE = "model.layers.1.mlp.experts.13.up_proj.weight"


class KeepsOneStaleTensor(MegatronHarness):
    def write_weight(self, name, tensor):
        if name != STALE:
            super().write_weight(name, tensor)


class KeepsItsPrefixCache(MegatronHarness):
    def asleep(self):
        return nullcontext()  # Suspending the engine would drop the cache too.

    def weights_changed(self):
        pass


def _on_rank_1():
    return os.environ["RANK"] == "1"


def norm_that_dies(*arguments):
    if _on_rank_1():
        os.kill(os.getpid(), signal.SIGKILL)
    return kernels.rms_norm(*arguments)


def norm_that_hangs(*arguments):
    if _on_rank_1():
        time.sleep(600)
    return kernels.rms_norm(*arguments)


def norm_that_differs(x, weight, eps):
    return kernels.rms_norm(x, weight, eps * 1000 if _on_rank_1() else eps)


class ReturnsOtherLogprobs(MegatronHarness):
    """Its logits are right. What it hands to a job is one bit off."""

    def generate(self, job):
        step = DynamicInferenceEngine.step_modern

        def off_by_a_bit(engine):
            result = step(engine)
            for request in result["finished_requests"]:
                returned = np.array(request.generated_log_probs, np.float32)
                request.generated_log_probs = np.nextafter(returned, np.float32(0)).tolist()
            return result

        with patched(DynamicInferenceEngine, "step_modern", off_by_a_bit):
            return super().generate(job)
