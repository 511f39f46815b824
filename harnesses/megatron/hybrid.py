"""Megatron's `HybridModel`, whose layers are each one block, and its Mamba forward pass."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.inference.config import MambaInferenceStateConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid import hybrid_layer_specs
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.transformer_layer import MoETransformerLayer
from torch import Tensor

from certify.core.spec import MLP, Attention, Mamba2, ModelSpec, MoE
from certify.protocol import Setup, UsageError
from harnesses.common.mamba import Mamba
from harnesses.kernels import Kernels
from harnesses.megatron.compat import mamba
from harnesses.megatron.compat.layers import CoreAttention, announce_use, torch_norm
from harnesses.megatron.mixing import mixed

LETTERS = {Mamba2: "M", Attention: "*", MLP: "-", MoE: "E"}  # Of a `hybrid_layer_pattern`.


def check_own_kernels(setup: Setup, device: torch.device) -> None:
    role, stack, spec = setup.role, setup.side.stack, setup.model.spec
    gaps = {
        "an epsilon other than 1e-5": spec.norm_epsilon != mamba.NORM_EPSILON,
        "a convolution of another width than 4": spec.blocks(Mamba2)[0].taps != mamba.TAPS,
    }
    if missing := [gap for gap, present in gaps.items() if present]:
        raise UsageError(
            f"{setup.model.name} uses {' and '.join(missing)}, which engine=megatron does not "
            f"load under stack={stack}. Use {role}.engine=transformers."
        )
    layers = setup.side.options.get("transformer_impl")
    if lacking := mamba.missing_libraries() or ["a GPU"] * (device.type != "cuda"):
        raise UsageError(
            f"Megatron's own hybrid stack needs {' and '.join(lacking)} under {role}.stack="
            f"{stack}. Install it on a node with a GPU, or use {role}.stack=invariant."
        )
    if layers == "local":
        raise UsageError(
            f"Megatron's own hybrid stack has no local layers. Remove {role}.options."
            "transformer_impl."
        )


def stack_spec(spec: ModelSpec, layers: str, invariant: bool) -> Any:
    """`layers` is Megatron's `transformer_impl`."""
    if layers == "local":
        return _local_spec(spec)
    if layers == "inference_optimized":
        return hybrid_layer_specs.hybrid_inference_stack_spec
    stack = hybrid_layer_specs.hybrid_stack_spec
    if not invariant:
        return stack
    layer = stack.submodules.mamba_layer
    mixer = _mixer(spec, layer.submodules.mixer.submodules)
    layer = replace(layer, submodules=replace(layer.submodules, mixer=mixer))
    return replace(stack, submodules=replace(stack.submodules, mamba_layer=layer))


def _mixer(spec: ModelSpec, projections: Any) -> Any:
    return ModuleSpec(mamba.Mixer, {"d_conv": spec.blocks(Mamba2)[0].taps}, projections)


def _local_spec(spec: ModelSpec) -> Any:
    """Megatron's own spec needs Transformer Engine. This one takes a GPT's local layers apart."""
    dense = get_gpt_layer_local_spec().submodules
    sparse = get_gpt_layer_local_spec(spec.experts or None).submodules
    add = dense.mlp_bda
    dense.self_attention.submodules.core_attention = CoreAttention

    def layer(kind: type, **parts: Any) -> Any:
        return ModuleSpec(kind, submodules=TransformerLayerSubmodules(**parts))

    mixer = _mixer(spec, MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear))
    return mamba.local_stack(
        mamba_layer=ModuleSpec(MambaLayer, submodules=MambaLayerSubmodules(torch_norm, mixer, add)),
        attention_layer=layer(
            TransformerLayer,
            input_layernorm=torch_norm,
            self_attention=dense.self_attention,
            self_attn_bda=add,
        ),
        mlp_layer=layer(MLPLayer, pre_mlp_layernorm=torch_norm, mlp=dense.mlp, mlp_bda=add),
        moe_layer=layer(
            MoETransformerLayer, pre_mlp_layernorm=torch_norm, mlp=sparse.mlp, mlp_bda=add
        ),
    )


def state_config(network: Any) -> Any:
    """None for a model or a pipeline stage without Mamba layers."""
    return MambaInferenceStateConfig.from_model(network, ssm_states_dtype=torch.float32)


def mamba_forward(
    kernels: Kernels,
    spec: ModelSpec,
    mixer: Any,
    hidden: Tensor,
    inference_context: Any = None,
    packed_seq_params: Any = None,
) -> tuple[Tensor, None]:
    """On [length, batch, hidden]."""
    projected, convolution = mixer.in_proj(hidden)[0], mamba.convolution(mixer)
    announce_use(mixer.norm)
    layer = Mamba(*convolution, mixer.A_log, mixer.D, mixer.dt_bias, mixer.norm.weight)
    batch = projected, packed_seq_params, inference_context
    return mixer.out_proj(mixed(kernels, spec, layer, mixer, *batch))
