"""Megatron's stock layers, with defects like the two that its invariant mode has on a GPU."""

import torch

from harnesses.megatron import MegatronHarness


class SplitsFewRows(MegatronHarness):
    def load(self, beside=None):
        super().load(beside)
        if self.setup.role == "training":
            return
        linear = self.network.decoder.layers[1].self_attention.linear_proj
        usual = linear.forward

        def forward(x):
            if x.shape[:-1].numel() > 65:
                return usual(x)
            halves = zip(x.chunk(2, -1), linear.weight.chunk(2, -1), strict=True)
            return sum(part @ weight.T for part, weight in halves), None

        linear.forward = forward


class RoundsExpertsOtherwise(MegatronHarness):
    def load(self, beside=None):
        super().load(beside)
        for expert in self.network.decoder.layers[2].mlp.experts.local_experts:
            expert.linear_fc1.register_forward_hook(
                lambda _module, _inputs, result: (result[0].to(torch.float8_e5m2).bfloat16(), None)
            )
