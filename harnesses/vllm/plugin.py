"""The entry points that vLLM calls in each of its processes. Unless asked, they do nothing."""

import os

INVARIANT = "CERTIFY_VLLM_INVARIANT"
ROW_SLICES = "CERTIFY_VLLM_ROW_SLICES"
EXPERT_SLICES = "CERTIFY_VLLM_EXPERT_SLICES"
CPU = "CERTIFY_VLLM_CPU"


def register() -> None:
    """Give every engine of this process the invariant kernels."""
    if _is_on(INVARIANT):
        from harnesses.vllm.invariant import Arithmetic, use

        use(Arithmetic(row_slices=_count(ROW_SLICES), expert_slices=_count(EXPERT_SLICES)))


def platform() -> str | None:
    return "harnesses.vllm.cpu.platform.TorchCpuPlatform" if _is_on(CPU) else None


def _is_on(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{variable}={value} is not understood. Use 1 or 0.")
    return value == "1"


def _count(variable: str) -> int | None:
    value = os.environ.get(variable)
    if value and not (value.isdecimal() and int(value)):
        raise ValueError(f"{variable}={value} is not a count. Use 1, 2, 4, ...")
    return int(value) if value else None
