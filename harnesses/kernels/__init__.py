"""Batch-invariant operators for CPUs and CUDA devices. See docs/kernels.md."""

from harnesses.kernels.attention import attention
from harnesses.kernels.batch import AttentionBatch, StateBatch
from harnesses.kernels.causal_conv import causal_conv
from harnesses.kernels.clamped_swiglu import clamped_swiglu
from harnesses.kernels.combine import combine
from harnesses.kernels.cpu.library import BuildError
from harnesses.kernels.delta_rule import delta_rule
from harnesses.kernels.experts import experts
from harnesses.kernels.gated_rms_norm import gated_rms_norm
from harnesses.kernels.geglu import geglu
from harnesses.kernels.grouped_linear import grouped_linear
from harnesses.kernels.linear import linear
from harnesses.kernels.logprobs import logprobs, truncate
from harnesses.kernels.mamba_scan import mamba_scan
from harnesses.kernels.rms_norm import rms_norm
from harnesses.kernels.rope import rope, rope_table
from harnesses.kernels.route import route
from harnesses.kernels.row_parallel_linear import row_parallel_linear
from harnesses.kernels.sigmoid_gate import sigmoid_gate
from harnesses.kernels.squared_relu import squared_relu
from harnesses.kernels.stack import OPERATORS, Kernels
from harnesses.kernels.swiglu import swiglu

__all__ = [
    "OPERATORS",
    "AttentionBatch",
    "BuildError",
    "Kernels",
    "StateBatch",
    "attention",
    "causal_conv",
    "clamped_swiglu",
    "combine",
    "delta_rule",
    "experts",
    "gated_rms_norm",
    "geglu",
    "grouped_linear",
    "linear",
    "logprobs",
    "mamba_scan",
    "rms_norm",
    "rope",
    "rope_table",
    "route",
    "row_parallel_linear",
    "sigmoid_gate",
    "squared_relu",
    "swiglu",
    "truncate",
]
