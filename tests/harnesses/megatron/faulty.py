"""Megatron with a mistake in it, and kernels that go wrong on one rank."""

import os
import signal
import time

from harnesses import kernels
from harnesses.megatron import MegatronHarness

STALE = "model.layers.1.mlp.experts.13.up_proj.weight"


class KeepsOneStaleTensor(MegatronHarness):
    def write_weight(self, name, tensor):
        if name != STALE:
            super().write_weight(name, tensor)


class KeepsItsPrefixCache(MegatronHarness):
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
