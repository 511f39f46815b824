"""The Triton path: forward passes whose result for a row depends on that row alone.

Three rules make that hold whatever tiles, layouts and vector widths the compiler picks:

- Sums go through `tl.dot`, which walks K in order, or through `tree_sum`. A plain `tl.sum` of
  floats would follow the layout, and the layout follows the inputs' alignment.
- `launch` turns off the contraction of products and sums. A fused one is written `tl.fma`.
- Nothing is tuned at run time or read back by the host, so every call fits in a CUDA graph.

Specialised kernels in Gluon take over long sequences on Hopper. Each repeats the arithmetic
of a general kernel, so the choice between the two changes no bit.

Backward passes need not be invariant, and use plain sums.

Arguments are checked by the front end, `harnesses.kernels`. Last strides must be 1.
"""
# ruff: noqa: F401

from harnesses.kernels.gpu.activations import (
    activation_backward,
    clamped_swiglu,
    clamped_swiglu_backward,
    geglu,
    geglu_backward,
    sigmoid_gate,
    sigmoid_gate_backward,
    squared_relu,
    swiglu,
)
from harnesses.kernels.gpu.attention import attention
from harnesses.kernels.gpu.attention_backward import attention_backward
from harnesses.kernels.gpu.causal_conv import causal_conv
from harnesses.kernels.gpu.causal_conv_backward import causal_conv_backward
from harnesses.kernels.gpu.combine import combine
from harnesses.kernels.gpu.delta_backward import delta_rule_backward
from harnesses.kernels.gpu.delta_rule import delta_rule
from harnesses.kernels.gpu.exp import exp
from harnesses.kernels.gpu.experts import experts
from harnesses.kernels.gpu.gated_rms_norm import gated_rms_norm, gated_rms_norm_backward
from harnesses.kernels.gpu.grouped_matmul import grouped_matmul, reads_mxfp8
from harnesses.kernels.gpu.log_softmax import log_softmax_at, log_softmax_backward
from harnesses.kernels.gpu.mamba_backward import mamba_scan_backward
from harnesses.kernels.gpu.mamba_scan import mamba_scan
from harnesses.kernels.gpu.matmul import matmul
from harnesses.kernels.gpu.mxfp8 import dequantise, quantise, round_to_mxfp8
from harnesses.kernels.gpu.rms_norm import add_rms_norm, rms_norm, rms_norm_backward
from harnesses.kernels.gpu.rope import rope
from harnesses.kernels.gpu.top_experts import top_experts, top_sigmoids
