"""Hugging Face Transformers' own models and cache, on either side of a run."""

from harnesses.transformers.harness import TransformersHarness
from harnesses.transformers.invariant import make_invariant

__all__ = ["TransformersHarness", "make_invariant"]
