"""What we rely on inside SGLang beyond its plugin interfaces, each checked before it is used.

Importing this module does not import SGLang, which reads its environment when it is imported.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from harnesses.common.patching import Seams
from harnesses.common.pieces import LocalExperts
from harnesses.limits.sglang import version

_seams = Seams(lambda: f"SGLang {version()}", "Install the official wheel of 1.0.1.")
require, replace, wrap, patched = _seams.require, _seams.replace, _seams.wrap, _seams.patched

# A class in a module's ancestry, the kind of module that it makes, and the attributes that we read.
MODULE_KINDS = {
    "RowParallelLinear": ("row_parallel_linear", ("weight", "bias", "reduce_results")),
    "LinearBase": ("linear", ("weight", "bias")),
    "RMSNorm": ("rms_norm", ("weight", "variance_epsilon")),
    "LogitsProcessor": ("head", ("_compute_lm_head", "logit_scale", "input_logprob_processor")),
}
# Each model has classes of its own for these kinds, so they are known by their children.
BLOCK_KINDS = {
    "attention": {"qkv_proj", "attn", "o_proj"},
    "mlp": {"gate_up_proj", "down_proj"},
    "mixture": {"gate", "topk", "experts"},
}
# The models whose layers call those modules, and compute nothing else that needs our kernels.
MODELS = tuple(
    f"{family}ForCausalLM"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "GraniteMoe")
)


def module_kind(module: torch.nn.Module) -> str | None:
    ancestry = {base.__name__ for base in type(module).__mro__}
    for name, (kind, attributes) in MODULE_KINDS.items():
        if name in ancestry:
            require(module, *attributes)
            return kind
    children = {name for name, _ in module.named_children()}
    return next((kind for kind, names in BLOCK_KINDS.items() if names <= children), None)


def tp_group() -> Any:
    from sglang.srt.runtime_context import get_parallel

    return get_parallel().tp_group


def all_to_all(output: torch.Tensor, shares: torch.Tensor) -> None:
    """The public method wraps this one in an operator that has no CPU back end."""
    require(group := tp_group(), "_all_to_all_single")
    group._all_to_all_single(output, shares)


def local_experts(block: Any) -> LocalExperts:
    experts = block.experts
    require(experts, "w13_weight", "w2_weight", "moe_ep_rank", "moe_ep_size", "reduce_results")
    first, second = experts.w13_weight.data, experts.w2_weight.data
    start = experts.moe_ep_rank * len(first)
    return LocalExperts(first, second, range(start, start + len(first)), experts.moe_ep_size == 1)


def on_routing(block: Any, listener: Callable[[torch.Tensor], None]) -> None:
    """Under the invariant stack, the block calls the listener in its router's place."""
    block.routed = listener
    block.topk.register_forward_hook(lambda _, __, choice: listener(choice.topk_ids))


def arguments_of(record: Any) -> dict[str, Any]:
    """Of a `ServerArgs`, as the user gave them."""
    return {name: getattr(record, name) for name in record.__struct_fields__}


def after_loading(listener: Callable[[Any], None]) -> None:
    """Tell the listener of each model runner, before that runs or captures its model."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    def load_model(original: Any, runner: Any) -> None:
        original(runner)
        listener(runner)

    wrap(ModelRunner, "load_model", load_model)


def instead_of_random_weights(fill: Callable[[Any], None]) -> AbstractContextManager:
    from sglang.srt.model_loader import loader

    return patched(loader, "initialize_dummy_weights", fill)


def keep_nccl_off() -> None:
    """Ranks on a CPU would start NCCL too. Without its library, they use gloo."""
    from sglang.srt.distributed.device_communicators import pynccl

    replace(pynccl, "NCCLLibrary", None)


def keep_sizes_on_a_cpu() -> None:
    """SGLang would pad the model's widths for its AMX kernels."""
    from sglang.srt.model_executor import model_runner

    replace(model_runner, "adjust_config_with_unaligned_cpu_tp", lambda config, *_: config)


def skip_fused_mlp() -> None:
    """On CUDA, each MLP would import CuTe and prepare a kernel that ours replace."""
    from sglang.srt.layers.dual_gemm import DualGemm

    replace(DualGemm, "_select_mode", lambda *_: None)


def watch_prompt_logits(
    original: Any, listener: Callable[[slice, torch.Tensor], None], **arguments: Any
) -> Any:
    """Call an input logprob processor's `forward`, and show the listener each chunk of logits."""
    done = 0

    def logits_of(compute: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal done
        logits = compute(*args, **kwargs)
        listener(slice(done, done + len(logits)), logits)
        done += len(logits)
        return logits

    return original(**arguments | {"get_logits_fn": partial(logits_of, arguments["get_logits_fn"])})
