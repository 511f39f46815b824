"""Install the invariant kernels into one Megatron `GPTModel` or `HybridModel`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel as parallel
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.utils import unwrap_model
from torch import Tensor

from harnesses import mamba
from harnesses.kernels import Kernels
from harnesses.megatron.attention import self_attention, use_attention
from harnesses.megatron.compat.layers import widen_bias
from harnesses.megatron.experts import Mixture, pack
from harnesses.megatron.groups import gatherer
from harnesses.megatron.hybrid import arithmetic_settings, mamba_forward
from harnesses.models.architecture import check_invariant, rotary_table
from harnesses.models.hybrid import is_hybrid

# Settings of a `TransformerConfig` that change the arithmetic, and the value that we cover.
COVERED = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "add_bias_linear": False,
    "attention_dropout": 0,
    "attention_output_gate": False,
    "attn_logit_softcapping": None,
    "context_parallel_size": 1,
    "enable_mhc_connections": False,
    "experimental_attention_variant": None,
    "fp32_residual_connection": False,
    "fp4": None,
    "fp8": None,
    "glu_linear_offset": 0,
    "hidden_dropout": 0,
    "layernorm_zero_centered_gamma": False,
    "moe_apply_probs_on_input": False,
    "moe_aux_loss_coeff": 0,
    "moe_expert_capacity_factor": None,
    "moe_input_jitter_eps": None,
    "moe_latent_size": None,
    "moe_mlp_glu_interleave_size": None,
    "moe_num_hash_layers": 0,
    "moe_router_enable_expert_bias": False,
    "moe_router_force_load_balancing": False,
    "moe_router_num_groups": None,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_shared_expert_intermediate_size": None,
    "moe_shortcut_connection": False,
    "moe_z_loss_coeff": None,
    "mtp_num_layers": None,
    "multi_latent_attention": False,
    "no_rope_freq": None,
    "qk_l2_norm": False,
    "rotary_interleaved": False,
    "softmax_type": "vanilla",
    "wide_residual": None,
    "window_size": None,
}


def make_invariant(
    model: Any, architecture: Any, slices: int | None = None, expert_slices: int | None = None
) -> None:
    """Make a model's logits independent of batching, packing, caching, EP and PP.

    Call it on each rank, once the model is on its device. It changes this model alone, in place,
    and keeps its parameters and their names. `architecture` is the model's Transformers config.
    Models agree whatever their TP if they share `slices`, a common multiple of their TP sizes, and
    `expert_slices`, the same for expert TP. The defaults are this model's own sizes.
    """
    model = unwrap_model(model)
    groups = model.pg_collection
    slices, expert_slices = slices or groups.tp.size(), expert_slices or groups.expt_tp.size()
    install(model, architecture, Kernels(), slices, expert_slices)


def install(
    model: Any, architecture: Any, kernels: Kernels, slices: int, expert_slices: int
) -> set[str]:
    """Return the operators that every forward pass will now call on this rank."""
    check_invariant(architecture)
    config, groups = model.config, model.pg_collection
    hybrid = is_hybrid(architecture)
    for name, value in (COVERED | (arithmetic_settings(architecture) if hybrid else {})).items():
        if (found := getattr(config, name)) != value:
            raise ValueError(f"The invariant stack does not cover {name}={found}. Use {value}.")
    if slices % groups.tp.size() or expert_slices % groups.expt_tp.size():
        raise ValueError("slices must be a multiple of TP, and expert_slices of expert TP.")
    forwards = Forwards(kernels, config, groups.tp, slices)
    mixture = Mixture(kernels, groups, expert_slices)
    table = None if hybrid else rotary_table(architecture, next(model.parameters()).device)
    operators = {"linear", "rms_norm", "row_parallel_linear"}

    def replace(module: Any, forward: Any) -> None:
        module.forward = partial(forward, module)

    def replace_mlp(mlp: Any) -> None:
        replace(mlp, forwards.mlp)
        replace(mlp.linear_fc1, forwards.column_linear)
        replace(mlp.linear_fc2, forwards.row_linear)
        operators.add("swiglu" if config.gated_linear_unit else "squared_relu")

    norms = [getattr(model.decoder, "final_norm" if hybrid else "final_layernorm", None)]
    # A hybrid's layer is a Mamba layer, or half of a GPT's.
    for layer in model.decoder.layers:
        if hasattr(layer, "mixer"):
            norms.append(layer.norm)
            replace(layer.mixer, partial(mamba_forward, kernels, architecture))
            replace(layer.mixer.in_proj, forwards.column_linear)
            replace(layer.mixer.out_proj, forwards.row_linear)
            operators.update(mamba.OPERATORS)
            continue
        attention, mlp = layer.self_attention, layer.mlp
        norms += [layer.input_layernorm, layer.pre_mlp_layernorm]
        if not isinstance(attention, IdentityOp):
            norms += [attention.q_layernorm, attention.k_layernorm]
            use_attention(attention, kernels)
            replace(attention, partial(self_attention, kernels, table))
            replace(attention.linear_qkv, forwards.column_linear)
            replace(attention.linear_proj, forwards.row_linear)
            operators |= {"attention"} if hybrid else {"attention", "rope"}
        if layer.is_moe_layer:
            pack(mlp.experts)
            replace(mlp, mixture.forward)
            replace(mlp.router, forwards.router)
            operators |= {"route", "experts", "combine"}
            if hybrid:
                replace_mlp(mlp.shared_experts)
                widen_bias(mlp.router)
        elif not isinstance(mlp, IdentityOp):
            replace_mlp(mlp)
    for norm in norms:
        if hasattr(norm, "weight"):
            replace(norm, forwards.rms_norm)
    if model.post_process:
        replace(model.output_layer, forwards.output_layer)
    model.position_embedding_type = "none"  # Attention has its own table.
    return operators


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


@dataclass
class Forwards:
    """A forward pass for each kind of module, on the module's own parameters."""

    kernels: Kernels
    config: Any
    tp: Any
    slices: int

    def rms_norm(self, module: Any, x: Tensor) -> Tensor:
        return self._normalized(x, module.weight)

    def column_linear(self, module: Any, x: Tensor) -> tuple[Tensor, None]:
        if hasattr(module, "layer_norm_weight"):  # Transformer Engine fuses the two.
            x = self._normalized(x, module.layer_norm_weight)
        bias = module.bias if module.bias is not None and module.bias.numel() else None
        return self._product(x, module.weight, bias, self.config.sequence_parallel), None

    def output_layer(
        self,
        module: Any,
        x: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, None]:
        """Logits are rounded to the model's dtype, whatever dtype is asked for."""
        weight = module.weight if weight is None else weight
        logits = self._product(x, weight, None, module.sequence_parallel)
        if module.gather_output if runtime_gather_output is None else runtime_gather_output:
            logits = parallel.gather_from_tensor_model_parallel_region(logits, self.tp)
        return logits.to(output_dtype or module.output_dtype or logits.dtype), None

    def row_linear(self, module: Any, x: Tensor) -> tuple[Tensor, None]:
        slices, gather = self.slices // self.tp.size(), gatherer(self.tp)
        y = self.kernels.row_parallel_linear(_rows(x), module.weight, None, slices, gather)
        y = y.unflatten(0, x.shape[:-1])
        if self.config.sequence_parallel:
            y = parallel.scatter_to_sequence_parallel_region(y, self.tp)
        return y, None

    def mlp(self, module: Any, x: Tensor, **unused: Any) -> tuple[Tensor, None]:
        both = module.linear_fc1(x)[0]
        if self.config.gated_linear_unit:
            activated = self.kernels.swiglu(*_rows(both).chunk(2, -1))
        else:
            activated = self.kernels.squared_relu(_rows(both))
        return module.linear_fc2(activated.unflatten(0, both.shape[:-1]))

    def router(self, module: Any, x: Tensor, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        dtype = torch.float64 if self.config.moe_router_dtype == "fp64" else torch.float32
        normalize = not self.config.moe_router_pre_softmax
        forced = () if ids is None else (ids,)
        route = self.kernels.route
        if self.config.moe_router_enable_expert_bias:
            scale = self.config.moe_router_topk_scaling_factor
            route = partial(route, sigmoid_bias=module.expert_bias, scale=scale)
        return route(_rows(x), module.weight, module.topk, normalize, dtype, *forced)

    def _normalized(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.kernels.rms_norm(_rows(x), weight, self.config.layernorm_epsilon).view(x.shape)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None, scattered: bool) -> Tensor:
        if scattered:
            x = parallel.gather_from_sequence_parallel_region(x, True, self.tp)
        elif self.tp.size() > 1:
            x = parallel.copy_to_tensor_model_parallel_region(x, self.tp)
        return self.kernels.linear(_rows(x), weight, bias).unflatten(0, x.shape[:-1])
