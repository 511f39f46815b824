"""vLLM's own engine, for generation. Every vLLM process imports this, so it stays light."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harnesses.vllm.harness import VllmHarness

__all__ = ["VllmHarness"]


def __getattr__(name: str) -> Any:
    if name != "VllmHarness":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from harnesses.vllm.harness import VllmHarness

    return VllmHarness
