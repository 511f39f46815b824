"""Switch the invariant kernels on for the SGLang engines that this process builds."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.server_args import ServerArgs

from certify.protocol import UsageError
from harnesses.common.forwards import origin, refuse, unknown
from harnesses.kernels import Kernels
from harnesses.limits.sglang import ATTENTION, check_arguments, check_spec
from harnesses.models.architecture import rotary_table, spec_of
from harnesses.sglang import compat, logprobs
from harnesses.sglang.attention import InvariantBackend
from harnesses.sglang.layers import Layers
from harnesses.sglang.plugin import EXPERT_SLICES, INVARIANT, ROW_SLICES

ARGUMENTS = {
    "attention_backend": ATTENTION,
    "moe_runner_backend": "triton",  # It never runs, but leaves the weights as they are.
    "disable_prefill_cuda_graph": True,
    "enforce_disable_flashinfer_allreduce_fusion": True,  # That kernel has a norm of its own.
}


@dataclass
class Arithmetic:
    kernels: Kernels
    row_slices: int | None  # Over all ranks. None is one for each.
    expert_slices: int | None
    router_dtype: torch.dtype = torch.float32
    operators: set[str] = field(default_factory=set)  # Those installed on this rank, once loaded.


_arithmetic: Arithmetic


def use(arithmetic: Arithmetic) -> None:
    """Every engine that is built from now on gets these kernels."""
    global _arithmetic
    _arithmetic = arithmetic
    _attach()


@cache
def _attach() -> None:
    register_attention_backend(ATTENTION)(lambda it: InvariantBackend(_arithmetic.kernels, it))
    add_attention_backend_choices([ATTENTION])
    compat.wrap(ServerArgs, "resolve_once", _configure)
    compat.keep_sizes_on_a_cpu()
    compat.skip_fused_mlp()
    compat.after_loading(_install)


def _configure(resolve: Any, arguments: Any) -> None:
    if not getattr(arguments, "_resolution_finished", False):
        check_arguments(compat.arguments_of(arguments))
        for name, value in ARGUMENTS.items():
            compat.replace(arguments, name, value)
    resolve(arguments)


def _install(runner: Any) -> None:
    settings, architecture = runner.server_args.resolved_dict(), runner.model_config.hf_config
    if any(settings[name] != value for name, value in ARGUMENTS.items()):
        raise UsageError(
            f"SGLang settled its arguments before certify's plugin ran. Set {INVARIANT}=1, and "
            "call sglang.srt.plugins.load_plugins(), before the job builds its ServerArgs."
        )
    check_arguments(settings)
    check_spec(spec := spec_of(architecture), invariant=True)
    refuse(_gaps(runner, settings))
    group = compat.tp_group()
    sharing_an_expert = group.world_size // settings["ep_size"] if spec.moe else 1
    layers = Layers(
        _arithmetic.kernels,
        spec,
        rotary_table(architecture, next(runner.model.parameters()).device),
        group,
        row_slices=_slices(ROW_SLICES, _arithmetic.row_slices, group.world_size),
        expert_slices=_slices(EXPERT_SLICES, _arithmetic.expert_slices, sharing_an_expert),
        router_dtype=_arithmetic.router_dtype,
    )
    if layers.expert_slices > 1 and runner.device == "cuda" and has_graphs(settings):
        raise UsageError(
            "The invariant stack for SGLang does not cover CUDA graphs over sliced experts. "
            "Set ep_size to tp_size, or disable_cuda_graph."
        )
    _arithmetic.operators = layers.install(runner.model)
    logprobs.install(_arithmetic.kernels, runner.sampler, runner.model.logits_processor)
    logging.getLogger("sglang.certify").warning("certify's invariant kernels are installed.")


def has_graphs(settings: dict[str, Any], phase: str = "decode") -> bool:
    return bool(settings["cuda_graph_config"][phase]["backend"] != "disabled")


def _gaps(runner: Any, settings: dict[str, Any]) -> Iterator[str]:
    network, model = runner.model, runner.model_config
    if type(network).__name__ not in compat.MODELS:
        yield unknown("", network)
    for path, module in network.named_modules():
        if not origin(type(module)).startswith(("sglang.", "torch.nn.")):
            yield unknown(path, module)
    gaps = {
        "quantization": model.quantization,
        "a context_length beyond max_position_embeddings": (
            model.context_len > model.hf_config.max_position_embeddings
        ),
        "an ep_size between 1 and tp_size": settings["ep_size"] not in (1, settings["tp_size"]),
        "CUDA graphs of prefills": has_graphs(settings, "prefill"),
        "weights that are packed for AMX": any(
            getattr(module, "use_intel_amx_backend", False) for module in network.modules()
        ),
    }
    for gap in (gap for gap, present in gaps.items() if present):
        yield f"The invariant stack for SGLang does not cover {gap}. Use SGLang's own kernels."


def _slices(variable: str, asked: int | None, ranks: int) -> int:
    if asked and asked % ranks:
        raise UsageError(
            f"{variable}={asked} is no multiple of the {ranks} ranks that share each matmul. "
            "Use the least common multiple of the two engines' sizes."
        )
    return asked or ranks
