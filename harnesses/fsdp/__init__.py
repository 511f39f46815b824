"""Transformers' models under FSDP2, for training."""

from harnesses.fsdp.harness import FsdpHarness

__all__ = ["FsdpHarness"]
