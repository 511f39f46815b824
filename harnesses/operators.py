"""Each operator, and the module whose `OPERATOR` is its record. `check` reads it without torch."""

REGISTRY = {
    "linear": "harnesses.kernels.linear",
    "row_parallel_linear": "harnesses.kernels.row_parallel_linear",
    "rms_norm": "harnesses.kernels.rms_norm",
    "rope": "harnesses.kernels.rope",
    "attention": "harnesses.kernels.attention",
    "swiglu": "harnesses.kernels.swiglu",
    "squared_relu": "harnesses.kernels.squared_relu",
    "geglu": "harnesses.kernels.geglu",
    "clamped_swiglu": "harnesses.kernels.clamped_swiglu",
    "sigmoid_gate": "harnesses.kernels.sigmoid_gate",
    "route": "harnesses.kernels.route",
    "grouped_linear": "harnesses.kernels.grouped_linear",
    "experts": "harnesses.kernels.experts",
    "combine": "harnesses.kernels.combine",
    "causal_conv": "harnesses.kernels.causal_conv",
    "mamba_scan": "harnesses.kernels.mamba_scan",
    "delta_rule": "harnesses.kernels.delta_rule",
    "gated_rms_norm": "harnesses.kernels.gated_rms_norm",
    "logprobs": "harnesses.kernels.logprobs",
}
