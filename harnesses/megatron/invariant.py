"""Install the invariant kernels into one Megatron `GPTModel` or `HybridModel`."""

from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.utils import unwrap_model

from certify.core.spec import LatentAttention, ModelSpec
from certify.protocol import UsageError
from harnesses.common import mamba
from harnesses.common.delta import OPERATORS as DELTA_OPERATORS
from harnesses.common.forwards import refuse, replace_forward
from harnesses.kernels import Kernels
from harnesses.limits.megatron import check_generates
from harnesses.limits.megatron_model import COVERS, check_trains_only
from harnesses.limits.models import check_invariant
from harnesses.limits.releases import naming_seams
from harnesses.megatron import coverage, delta, latent
from harnesses.megatron.attention import check_mask, self_attention, use_attention
from harnesses.megatron.compat.layers import mark_experts, widen_bias
from harnesses.megatron.experts import Mixture, pack
from harnesses.megatron.forwards import Forwards
from harnesses.megatron.hybrid import mamba_forward
from harnesses.megatron.router import router_forward
from harnesses.models.architecture import rotary_table, spec_of


@naming_seams("megatron-core")
def make_invariant(
    model: Any, architecture: Any, slices: int | None = None, expert_slices: int | None = None
) -> None:
    """Make a model's logits independent of batching, packing, caching, EP, PP and CP.

    Call it on each rank, once the model is on its device. `model` may be wrapped, or a list of
    chunks. It changes this model alone, in place, and keeps its parameters and their names.
    `architecture` is the model's Transformers config. A module or a setting that the kernels do
    not cover raises `ValueError`; a module that is added later does so in the next forward pass.

    Models agree whatever their TP if they share `slices`, a common multiple of their TP sizes, and
    `expert_slices`, the same for expert TP. The defaults are this model's own sizes.
    """
    chunks = unwrap_model(list(model) if isinstance(model, list | tuple) else [model])
    if not chunks:
        raise UsageError("make_invariant got an empty list. Pass the model's chunks.")
    check_invariant(spec := spec_of(architecture), COVERS)
    for chunk in chunks:  # A refusal changes none of them.
        refuse(coverage.uncovered(chunk, spec))
    for chunk in chunks:
        groups = chunk.pg_collection
        sizes = slices or groups.tp.size(), expert_slices or groups.expt_tp.size()
        install(chunk, architecture, Kernels(), *sizes)
        chunk.decoder.register_forward_pre_hook(partial(_guard, chunk, spec), with_kwargs=True)


def _guard(model: Any, spec: ModelSpec, decoder: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    refuse(coverage.gaps(model))
    if kwargs.get("inference_context") is not None:
        check_generates()
        check_trains_only(spec, "Generate with another engine.")
        if model.pg_collection.cp.size() > 1:
            raise UsageError("Generation has no context parallelism. Build its model with CP1.")
    elif kwargs.get("packed_seq_params") is None:
        check_mask(kwargs.get("attention_mask"), model.pg_collection.cp)


def install(
    model: Any, architecture: Any, kernels: Kernels, slices: int, expert_slices: int
) -> set[str]:
    """Return the operators that every forward pass will now call on this rank."""
    check_invariant(spec := spec_of(architecture), COVERS)
    refuse(coverage.uncovered(model, spec))
    config, groups = model.config, model.pg_collection
    if slices % groups.tp.size() or expert_slices % groups.expt_tp.size():
        raise ValueError("slices must be a multiple of TP, and expert_slices of expert TP.")
    forwards = Forwards(kernels, config, groups.tp, slices, config.layernorm_epsilon)
    table = rotary_table(architecture, next(model.parameters()).device) if spec.rope else None
    attends = ["attention", *["rope"] * bool(spec.rope), *["sigmoid_gate"] * spec.attention.gate]
    mixes = ["experts", "combine", *["sigmoid_gate"] * bool(spec.moe and spec.moe.shared_gate)]
    by_kind: dict[str, Any] = {
        "rms_norm": (forwards.rms_norm, []),
        "column_linear": (forwards.column_linear, []),
        "whole_linear": (forwards.whole_linear, []),
        "row_linear": (forwards.row_linear, []),
        "output_layer": (forwards.output_layer, []),
        "mlp": (forwards.mlp, ["swiglu" if config.gated_linear_unit else "squared_relu"]),
        "attention": (partial(self_attention, kernels, table), attends),
        "mamba": (partial(mamba_forward, kernels, spec), mamba.OPERATORS),
        "delta": (partial(delta.forward, forwards, spec), DELTA_OPERATORS),
        "router": (partial(router_forward, kernels), ["route"]),
        "mixture": (Mixture(kernels, groups, expert_slices).forward, mixes),
    }
    if isinstance(block := spec.attention, LatentAttention):
        assert table is not None
        by_kind |= latent.Latent(
            block, replace(forwards, epsilon=block.norm_epsilon), table
        ).kinds()
    operators = {"linear", "rms_norm", "row_parallel_linear"}
    for kind, module in coverage.places(model):
        forward, called = by_kind[kind]
        replace_forward(module, forward)
        operators.update(called)
        if kind == "attention":
            use_attention(module, kernels)
        elif kind == "mixture":
            pack(module.experts)
            mark_experts(module.experts)
            widen_bias(module.router)
    model.position_embedding_type = "none"  # Attention has its own table.
    return operators
