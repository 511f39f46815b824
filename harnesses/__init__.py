"""Engine harnesses, the batch-invariant kernels and the model presets."""

from harnesses.audit import is_invariant

__all__ = ["is_invariant"]
