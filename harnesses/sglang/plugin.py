"""The entry point that SGLang calls in each of its processes. Unless asked, it does nothing."""

import traceback

from harnesses.common.switches import count, is_on

INVARIANT = "CERTIFY_SGLANG_INVARIANT"
ROW_SLICES = "CERTIFY_SGLANG_ROW_SLICES"
EXPERT_SLICES = "CERTIFY_SGLANG_EXPERT_SLICES"


def register() -> None:
    """Give every engine of this process the invariant kernels, or end the process."""
    try:
        if is_on(INVARIANT):
            slices = count(ROW_SLICES), count(EXPERT_SLICES)
            from harnesses.kernels import Kernels
            from harnesses.sglang.invariant import Arithmetic, use

            use(Arithmetic(Kernels(), *slices))
    except Exception as error:
        # SGLang logs a plugin's `Exception`, and goes on to serve with its own kernels.
        traceback.print_exc()
        raise SystemExit(f"certify's plugin for SGLang failed: {error}") from error
