"""Engines that do not follow the recipe."""

from harnesses.precision.storage import quantise_modules
from harnesses.transformers import TransformersHarness


class QuantisesALayerUnasked(TransformersHarness):
    def load(self, beside=None):
        super().load(beside)
        quantise_modules(self.network, {"decoder.layers.2.mlp.experts.linear_fc2": "bf16"}, False)


class IgnoresTheRecipe(TransformersHarness):
    def load(self, beside=None):
        self.setup.model.mxfp8.clear()
        super().load(beside)


class KeepsStaleStorage(TransformersHarness):
    def write_weight(self, name, tensor):
        if "layers.1.mlp.experts." not in name:
            super().write_weight(name, tensor)
