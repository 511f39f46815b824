"""vLLM's CPU worker, given the operators that its wheel lacks."""

from functools import cache
from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from harnesses.vllm import compat
from harnesses.vllm.cpu import operators, recurrent


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _supply_operators()
        super().__init__(*args, **kwargs)


@cache
def _supply_operators() -> None:
    from vllm.model_executor.layers import utils

    vars(torch.ops._C)["init_cpu_memory_env"] = lambda nodes: None  # Binds memory to a NUMA node.
    # Looked up, but the platform runs their PyTorch forms.
    vars(torch.ops._C).update(dict.fromkeys(("gelu_new", "gelu_fast", "gelu_quick")))
    compat.replace(utils, "check_cpu_sgl_kernel", lambda *shape: False)
    _admit_ungated_experts()
    if compat.has_module("vllm._cpu_ops"):
        _supply_v2()
    else:
        _supply_v1()


def _supply_v2() -> None:
    from vllm import _cpu_ops
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
    from vllm.v1.worker.cpu import logprob

    for operator in operators.BOOKKEEPING:
        compat.replace(_cpu_ops, f"{operator.__name__}_cpu", operator)
    for operator in recurrent.OPERATORS:
        compat.replace(_cpu_ops, operator.__name__, operator)
    compat.replace(
        causal_conv1d, "causal_conv1d_update_cpu_vec", _cpu_ops.causal_conv1d_update_cpu_vec
    )
    compat.replace(_cpu_ops, "causal_conv1d_weight_pack", lambda weight: weight[:, None])
    compat.replace(cpu_moe, "cpu_prepack_moe_weight", lambda weight, isa: weight)
    compat.replace(cpu_moe, "cpu_fused_moe", operators.fused_moe)
    experts = cpu_moe.CPUUnquantizedExperts
    # Padded experts would no longer be the checkpoint's tensors.
    compat.replace(experts, "output_alignment", 1)
    supports = experts._supports_activation
    ungated = staticmethod(lambda it: supports(it) or it.value == "relu2_no_mul")
    compat.replace(experts, "_supports_activation", ungated)
    compat.replace(experts, "_supports_no_act_and_mul", staticmethod(lambda: True))
    _uncompile(logprob, "compute_token_logprobs", "_compute_token_ranks")


def _supply_v1() -> None:
    """Older releases have only the V1 model runner on a CPU, and experts in PyTorch."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe
    from vllm.v1.sample import sampler
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    def bookkeeping(original: Any, runner: Any, *args: Any) -> Any:
        """It would rewind a seeded request's generator, which only a GPU's can do."""
        with compat.patched(runner.input_batch, "generators", {}):
            return original(runner, *args)

    compat.wrap(CPUModelRunner, "_bookkeeping_sync", bookkeeping)
    vars(torch.ops._C)["compute_slot_mapping_kernel_impl"] = operators.map_slots_in_order
    # Looked up, but a CPU runs their PyTorch forms.
    vars(torch.ops._C).update(dict.fromkeys(("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")))
    compat.replace(_custom_ops, "causal_conv1d_weight_pack", lambda weight: weight[:, None])
    # The oldest build a module in each call, which fails outside of loading.
    compat.require(cpu_fused_moe, "_CPU_MOE_ACT_FN")
    cpu_fused_moe._CPU_MOE_ACT_FN[cpu_fused_moe.MoEActivation.SILU] = SiluAndMul.forward_native
    _uncompile(sampler, "batched_count_greater_than")
    _uncompile(topk_topp_sampler, "compiled_random_sample")


def _uncompile(module: Any, *names: str) -> None:
    """torch.compile takes seconds to trace these small functions."""
    compat.require(module, *names)
    for name in names:
        setattr(module, name, getattr(module, name).__wrapped__)


def _admit_ungated_experts() -> None:
    """vLLM builds squared-ReLU experts only for a GPU. The invariant stack needs their weights."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    def check(original: Any, config: Any, *args: Any) -> None:
        try:
            original(config, *args)
        except NotImplementedError as error:  # It is the last of the checks.
            if "is_act_and_mul" not in str(error):
                raise

    compat.wrap(FusedMoEConfig, "__post_init__", check)
