"""Faults that are coarse enough to show in the fewest tokens, and engines that resist tracing."""

import json
import os

import torch

from certify.families import presets
from harnesses import kernels
from harnesses.transformers import TransformersHarness
from tests.faults.arithmetic import attention_where, norm_rounded_twice
from tests.faults.engines import Straying

FIXED = "CERTIFY_TEST_FIXED"  # Stands for an edit of the kernel's source.


def norm_from_300_rows(x, weight, eps):
    strays = len(x) >= 300 and FIXED not in os.environ
    return (norm_rounded_twice if strays else kernels.rms_norm)(x, weight, eps)


def down_proj_up_to_20_rows(x, weight, bias=None):
    if len(x) > 20 or weight.shape != (192, 448):
        return kernels.linear(x, weight, bias)
    halves = zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)
    return sum(kernels.linear(*half) for half in halves)


def attention_decoding_from_70_keys(q, k, v, batch, scale):
    usual = kernels.attention(q, k, v, batch, scale)
    other = attention_where(lambda new, keys: new == 1 and keys >= 70, q, k, v, batch, scale * 1.01)
    strays = (batch.query_offsets.diff() == 1) & (batch.key_lengths >= 70)
    return other.where(strays.repeat_interleave(batch.query_offsets.diff())[:, None, None], usual)


class Shy(TransformersHarness):
    """Like a fused path that steps aside for hooks."""

    def load(self, beside=None):
        super().load(beside)
        norm = self.network.model.norm
        usual = norm.forward

        def forward(x):
            return usual(x) if norm._forward_hooks else usual(x).to(torch.float8_e4m3fn).to(x.dtype)

        norm.forward = forward


class Opaque(TransformersHarness):
    def trace(self, *arguments):
        return None


class RowCountInTheEngine(Straying):
    """The engine picks the kernel for a whole pass, so calling the operator again shows nothing."""

    layer, operator, other = 0, "rms_norm", norm_rounded_twice

    def strays(self, launch, keys):
        return len(keys) >= 256


class FewRowsInTheEngine(RowCountInTheEngine):
    def strays(self, launch, keys):
        return len(keys) <= 20


class BandOfRowsInTheEngine(RowCountInTheEngine):
    def strays(self, launch, keys):
        return 40 <= len(keys) <= 60


class LongSequencesInTheEngine(RowCountInTheEngine):
    """A single prefill cannot tell this from a row count."""

    def strays(self, launch, keys):
        return keys[:, 1].max() >= 100


class DecodeInTheEngine(RowCountInTheEngine):
    def strays(self, launch, keys):
        return launch.decode


class NeighboursInTheEngine(RowCountInTheEngine):
    def strays(self, launch, keys):
        return launch.requests > 1


class LatePositions(TransformersHarness):
    def load(self, beside=None):
        super().load(beside)

        def nudge(module, args, result):
            late = torch.from_numpy(self.recorder.keys[:, 1] >= 50).view(*result.shape[:2], 1)
            return (result * 1.01).where(late, result)

        self.network.model.embed_tokens.register_forward_hook(nudge)


def attention_from_256_rows(q, k, v, batch, scale):
    return kernels.attention(q, k, v, batch, scale * (1.01 if len(q) >= 256 else 1))


def attention_decoding_at_70_to_90_keys(q, k, v, batch, scale):
    strays = (batch.query_offsets.diff() == 1) & (batch.key_lengths >= 70)
    strays = (strays & (batch.key_lengths <= 90)).repeat_interleave(batch.query_offsets.diff())
    usual, other = (kernels.attention(q, k, v, batch, scale * it) for it in (1, 1.01))
    return other.where(strays[:, None, None], usual)


def rope_off_at_50_to_80(x, positions, table):
    strays = ((positions >= 50) & (positions <= 80))[:, None, None]
    return kernels.rope(x, positions, table * 1.01).where(strays, kernels.rope(x, positions, table))


def norm_unlike_the_built_in_twice_over(x, weight, eps):
    """It differs from the built-in at every row count, and from itself at a count never used."""
    return norm_rounded_twice(x, weight, eps) * (1.01 if len(x) == 1 else 1)


class DropsYarnsFactor(TransformersHarness):
    def load(self, beside=None):
        super().load(beside)
        rotary = self.network.model.rotary_emb
        assert rotary.attention_scaling > 1
        rotary.attention_scaling = 1.0


class ScalesItsLogits(TransformersHarness):
    def load(self, beside=None):
        super().load(beside)
        self.network.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)


class MixesUpItsExperts(TransformersHarness):
    """The last layer's experts hold each other's down projections."""

    def load(self, beside=None):
        super().load(beside)
        weight = self.network.model.layers[-1].mlp.experts.down_proj
        weight.data = weight.data.roll(1, 0)


class WrongUnderLeftPadding(TransformersHarness):
    """Under left padding alone, the last layer's MLP has half its effect."""

    def load(self, beside=None):
        super().load(beside)

        def halve(module, args, result):
            return result / 2 if self.recorder.job.schedule.padding == "left" else result

        self.network.model.layers[-1].mlp.up_proj.register_forward_hook(halve)


def with_yarn(folder):
    """The settings for `tiny-dense` with its context extended fourfold."""
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    config = presets()["tiny-dense"] | {"rope_parameters": rope | {"rope_theta": 1e6}}
    (model := folder / "yarn").mkdir()
    (model / "config.json").write_text(json.dumps(config))
    return f"model.name={model}", "model.weights=synthetic"
