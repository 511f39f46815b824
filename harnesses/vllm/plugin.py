"""The entry points that vLLM calls in each of its processes. Unless asked, they do nothing."""

from harnesses.common.switches import count, is_on

INVARIANT = "CERTIFY_VLLM_INVARIANT"
ROW_SLICES = "CERTIFY_VLLM_ROW_SLICES"
EXPERT_SLICES = "CERTIFY_VLLM_EXPERT_SLICES"
CPU = "CERTIFY_VLLM_CPU"


def register() -> None:
    """Give every engine of this process the invariant kernels."""
    if is_on(INVARIANT):
        from harnesses.vllm.invariant import Arithmetic, use

        use(Arithmetic(row_slices=count(ROW_SLICES), expert_slices=count(EXPERT_SLICES)))


def platform() -> str | None:
    return "harnesses.vllm.cpu.platform.TorchCpuPlatform" if is_on(CPU) else None
