"""Megatron-Core: its dynamic inference engine, and its training forward pass."""

from harnesses.limits.releases import naming_seams
from harnesses.megatron import compat  # noqa: F401  It looks for Megatron before that loads.

with naming_seams("megatron-core"):
    from harnesses.megatron.harness import MegatronHarness
    from harnesses.megatron.invariant import make_invariant

__all__ = ["MegatronHarness", "make_invariant"]
