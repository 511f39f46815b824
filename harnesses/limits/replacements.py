"""What `kernels` may name. Only a run imports the functions."""

import difflib

from certify.protocol import Setup, UsageError

# Those of `harnesses.kernels`, which imports torch.
OPERATORS = (
    "linear",
    "row_parallel_linear",
    "rms_norm",
    "rope",
    "attention",
    "swiglu",
    "squared_relu",
    "route",
    "grouped_linear",
    "experts",
    "combine",
    "causal_conv",
    "mamba_scan",
    "gated_rms_norm",
    "logprobs",
)


def check_replacements(setup: Setup) -> None:
    for operator, target in setup.side.kernels.items():
        key = f"{setup.role}.kernels.{operator}"
        if operator not in OPERATORS:
            near = difflib.get_close_matches(operator, OPERATORS, n=1)
            hint = f"Did you mean {near[0]}? " if near else ""
            raise UsageError(f"{key} is no operator. {hint}Use {', '.join(OPERATORS)}.")
        if ":" not in target:
            raise UsageError(f"{key}={target} names no function. Write package.module:function.")
