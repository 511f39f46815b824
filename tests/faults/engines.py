"""The Transformers harness, each time with one thing wrong."""

import math

import torch

from harnesses import kernels
from harnesses.common.reductions import ReductionWatch
from harnesses.transformers import TransformersHarness
from harnesses.transformers.caches import PrefixCache
from tests.faults import arithmetic
from tests.faults.kernels import attention_that_sees_a_neighbour


def _through_fp8(tensor):
    return tensor.to(torch.float8_e4m3fn).to(tensor.dtype)


class Straying(TransformersHarness):
    """In one layer, an operator takes other arithmetic during the passes that `strays` picks."""

    layer, operator, other = None, None, None

    def __init__(self, setup, progress):
        super().__init__(setup, progress)
        self.in_pass = self.in_layer = False
        self.kernels = kernels.Kernels({self.operator: self._dispatch})
        self.watch = ReductionWatch(self.kernels)
        self.listeners.append(lambda *seen: setattr(self, "in_pass", self.strays(*seen)))

    def load(self, beside=None):
        super().load(beside)
        layer = self.network.model.layers[self.layer]
        layer.register_forward_pre_hook(lambda *_: setattr(self, "in_layer", True))
        layer.register_forward_hook(lambda *_: setattr(self, "in_layer", False))

    def _dispatch(self, *arguments):
        strays = self.in_pass and self.in_layer
        return (type(self).other if strays else getattr(kernels, self.operator))(*arguments)


class RecomputesOtherwise(Straying):
    layer, operator, other = 1, "swiglu", arithmetic.swiglu_rounded_twice

    def strays(self, launch, keys):
        """A pass that holds both a request's first token and one that it generated."""
        return any(
            {0, len(request.prompt)} <= set(keys[keys[:, 0] == request.id, 1].tolist())
            for request in self.recorder.job.requests
        )


class TunedByTheFirstPass(Straying):
    layer, operator, other = 2, "linear", arithmetic.split_k_linear
    first = None

    def strays(self, launch, keys):
        self.first = self.first or launch
        return self.first.requests >= 8


class FusesForGradients(Straying):
    layer, operator, other = 3, "rms_norm", arithmetic.norm_rounded_twice

    def strays(self, launch, keys):
        return launch.gradients


class LeaksAcrossAPack(Straying):
    layer, operator, other = 2, "attention", attention_that_sees_a_neighbour

    def strays(self, launch, keys):
        return self.recorder.job.schedule.padding == "packed"


class CountsPaddingAsPositions(TransformersHarness):
    """RoPE is relative, so only its rounding changes."""

    def load(self, beside=None):
        super().load(beside)
        self.network.register_forward_pre_hook(self._renumber, with_kwargs=True)

    def _renumber(self, network, args, inputs):
        if "attention_mask" in inputs:
            mask = inputs["attention_mask"]
            inputs["position_ids"] = torch.ones_like(mask).cumsum(1) - 1
        return args, inputs


class Fp8Prefixes(PrefixCache):
    def store(self, tokens, keys):
        super().store(tokens, [_through_fp8(tensor) for tensor in keys])


class CompressesItsPrefixCache(TransformersHarness):
    def load(self, beside=None):
        super().load(beside)
        self.prefixes = Fp8Prefixes()


class Float32Head(TransformersHarness):
    def load(self, beside=None):
        super().load(beside)
        head = self.network.lm_head
        head.forward = lambda x: self.kernels.linear(
            x.flatten(0, 1).float(), head.weight.float()
        ).unflatten(0, x.shape[:2])


class OneWeightInFp8(TransformersHarness):
    def load(self, beside=None):
        super().load(beside)
        name = "model.layers.2.mlp.up_proj.weight"
        self.write_weight(name, _through_fp8(self.read_weight(name)))


class SwapsGateAndUp(TransformersHarness):
    """They have the same shape, so nothing objects."""

    def load(self, beside=None):
        super().load(beside)
        mlp = self.network.model.layers[1].mlp
        mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight


class KeepsItsPrefixCache(TransformersHarness):
    def weights_changed(self):
        pass


class RefitsHalfATensor(TransformersHarness):
    """Colocated generation has a model of its own, and stops reading one tensor too early."""

    def load(self, beside=None):
        super().load()
        self.trainer = beside

    def write_weight(self, name, tensor):
        if name == "model.layers.3.self_attn.o_proj.weight":
            half = len(tensor) // 2
            tensor = torch.cat([tensor[:half], self.read_weight(name)[half:]])
        super().write_weight(name, tensor)


class NarrowsWhatItIsSent(TransformersHarness):
    def write_weight(self, name, tensor):
        super().write_weight(name, tensor.bfloat16())


class PacksOnlyAtLoad(TransformersHarness):
    """One linear reads a copy of its weight, which a refit leaves as it is."""

    def load(self, beside=None):
        super().load(beside)
        up = self.network.model.layers[1].mlp.up_proj
        packed = up.weight.detach().clone()
        up.forward = lambda x: self.kernels.linear(x.flatten(0, 1), packed).unflatten(
            0, x.shape[:2]
        )


class LosesItsRopeTableAsleep(TransformersHarness):
    def load(self, beside=None):
        self.slept = False
        self.kernels = kernels.Kernels({"rope": self._rope})
        self.watch = ReductionWatch(self.kernels)
        super().load(beside)

    def asleep(self):
        self.slept = True
        return super().asleep()

    def _rope(self, x, positions, table):
        return kernels.rope(x, positions, torch.zeros_like(table) if self.slept else table)


class ScalesItsScoresInOneLayer(TransformersHarness):
    """The kernel is right, and is given the wrong scale."""

    def load(self, beside=None):
        super().load(beside)
        self.network.model.layers[3].self_attn.scaling *= 1.01


class AppliesYarnsFactor(TransformersHarness):
    """Only this side scales RoPE as YaRN does for a fourfold context."""

    def load(self, beside=None):
        super().load(beside)
        self.network.model.rotary_emb.attention_scaling = 1 + 0.1 * math.log(4)
