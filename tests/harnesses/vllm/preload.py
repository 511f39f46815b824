"""The imports of the process that the tests' vLLM workers are forked from."""

import gc
import os
from importlib import import_module

from harnesses.vllm import compat, plugin, settings

os.environ.update(settings.PRIVATE | settings.LOOPBACK | {plugin.CPU: "1"})
for name in (
    "certify.running.serve",
    "harnesses.vllm.harness",
    "vllm.v1.engine.llm_engine",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.models.qwen3_moe",
    "harnesses.vllm.cpu.worker",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.renderers.hf",
):
    import_module(name)
if compat.has_module(name := "vllm.v1.worker.cpu.standalone_model_runner"):
    import_module(name)
gc.freeze()  # vLLM collects garbage often, and each time would copy all of this.
