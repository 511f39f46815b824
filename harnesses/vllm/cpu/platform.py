"""vLLM's own CPU worker and model runner, with PyTorch in place of its compiled library."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

from certify.protocol import UsageError

CACHE_BYTES = 2**30  # vLLM would take most of the machine's memory.


class TorchCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *_: Any, **__: Any
    ) -> str:
        if attn_selector_config.use_mla:
            raise UsageError(
                "certify's CPU platform lacks vLLM's own latent attention. Use a GPU, or set "
                "generation.options.env.VLLM_MLA_DISABLE=1."
            )
        if selected_backend is not None and selected_backend.name == "CUSTOM":
            return selected_backend.get_path()
        return "harnesses.vllm.cpu.attention.TorchBackend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Keep the size that a GPU has, which for a hybrid is enough for a Mamba state."""
        if vllm_config.model_config.is_hybrid:
            Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        from harnesses.vllm import compat

        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "harnesses.vllm.cpu.worker.TorchCpuWorker"
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or CACHE_BYTES
        if not compat.has_module("vllm._cpu_ops"):  # vLLM's V1 model runner overlaps only on a GPU.
            vllm_config.scheduler_config.async_scheduling = False
        compat.skip_jit_warmup(vllm_config)
        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.custom_ops = ["none"]
        compilation.ir_enable_torch_wrap = False
