"""Engine harnesses and the batch-invariant kernels."""

from harnesses.audit import is_invariant

__all__ = ["is_invariant"]
