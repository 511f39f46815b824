"""vLLM's CPU worker, given the operators that its wheel lacks."""

from functools import cache
from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from harnesses.vllm import compat
from harnesses.vllm.cpu import operators


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _supply_operators()
        super().__init__(*args, **kwargs)


@cache
def _supply_operators() -> None:
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.v1.worker.cpu import logprob

    vars(torch.ops._C)["init_cpu_memory_env"] = lambda nodes: None  # Binds memory to a NUMA node.
    for operator in operators.BOOKKEEPING:
        compat.replace(_cpu_ops, f"{operator.__name__}_cpu", operator)
    compat.replace(_cpu_ops, "causal_conv1d_weight_pack", lambda weight: weight[:, None])
    compat.replace(cpu_moe, "cpu_prepack_moe_weight", lambda weight, isa: weight)
    compat.replace(cpu_moe, "cpu_fused_moe", operators.fused_moe)
    # Padded experts would no longer be the checkpoint's tensors.
    compat.replace(cpu_moe.CPUUnquantizedExperts, "output_alignment", 1)
    _admit_ungated_experts(cpu_moe.CPUUnquantizedExperts)
    compat.replace(utils, "check_cpu_sgl_kernel", lambda *shape: False)
    # torch.compile takes seconds to trace these two, and then runs them as they are.
    for name in "compute_token_logprobs", "_compute_token_ranks":
        compat.require(logprob, name)
        setattr(logprob, name, getattr(logprob, name).__wrapped__)


def _admit_ungated_experts(experts: Any) -> None:
    """vLLM builds squared-ReLU experts only for a GPU. The invariant stack needs their weights."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    def check(original: Any, config: Any, *args: Any) -> None:
        try:
            original(config, *args)
        except NotImplementedError as error:  # It is the last of the checks.
            if "is_act_and_mul" not in str(error):
                raise

    compat.wrap(FusedMoEConfig, "__post_init__", check)
    supports = experts._supports_activation
    ungated = staticmethod(lambda it: supports(it) or it.value == "relu2_no_mul")
    compat.replace(experts, "_supports_activation", ungated)
    compat.replace(experts, "_supports_no_act_and_mul", staticmethod(lambda: True))
