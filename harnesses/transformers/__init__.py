"""Hugging Face Transformers' own models and cache, on either side of a run."""

from harnesses.transformers.harness import TransformersHarness
from harnesses.transformers.head import model_logprobs
from harnesses.transformers.invariant import make_invariant
from harnesses.transformers.tensors import merged_weights

__all__ = ["TransformersHarness", "make_invariant", "merged_weights", "model_logprobs"]
