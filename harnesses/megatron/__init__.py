"""Megatron-Core: its dynamic inference engine, and its training forward pass."""

from harnesses.megatron import compat  # noqa: F401  It checks the version before Megatron loads.
from harnesses.megatron.harness import MegatronHarness
from harnesses.megatron.invariant import make_invariant

__all__ = ["MegatronHarness", "make_invariant"]
