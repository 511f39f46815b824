"""Engines whose updates or refits go wrong."""

from harnesses.transformers import TransformersHarness

STALE = "model.layers.2.mlp.experts.5.up_proj.weight"


class KeepsOneStaleTensor(TransformersHarness):
    def write_weight(self, name, tensor):
        if name != STALE:
            super().write_weight(name, tensor)


class TrainsOnOtherBits(TransformersHarness):
    """Rescoring agrees with generation, and the update's own forward pass does not."""

    def update(self, job, advantages, old):
        outcome = super().update(job, advantages, old)
        outcome.completions[0].logprobs.view("int32")[0] += 1
        return outcome


class FlipsAnExpertThatNoLogprobSees(TransformersHarness):
    """The last layer's choice for a prompt token feeds nothing that is compared."""

    def load(self, beside=None):
        super().load(beside)
        self.network.model.layers[-1].mlp.gate.register_forward_hook(self._flip, prepend=True)

    def _flip(self, router, inputs, output):
        logits, probs, ids = output
        ids = ids.clone()
        ids[0] = (ids[0] + 1) % 16
        return logits, probs, ids
