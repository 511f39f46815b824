"""Selective MXFP8 for any PyTorch engine. See docs/precision.md."""
