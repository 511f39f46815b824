"""Install the invariant kernels into one Megatron `GPTModel` or `HybridModel`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel as parallel
from megatron.core.utils import unwrap_model
from torch import Tensor

from certify.protocol import UsageError
from harnesses.common import mamba
from harnesses.common.forwards import as_rows, autocast_dtype, refuse, replace_forward
from harnesses.kernels import Kernels
from harnesses.limits.megatron import check_generates
from harnesses.limits.models import check_invariant
from harnesses.limits.releases import naming_seams
from harnesses.megatron import coverage
from harnesses.megatron.attention import check_mask, self_attention, use_attention
from harnesses.megatron.compat.layers import logits_dtype, widen_bias
from harnesses.megatron.experts import Mixture, pack
from harnesses.megatron.groups import gatherer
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
    check_invariant(spec := spec_of(architecture))
    for chunk in chunks:  # A refusal changes none of them.
        refuse(coverage.uncovered(chunk, spec))
    for chunk in chunks:
        groups = chunk.pg_collection
        sizes = slices or groups.tp.size(), expert_slices or groups.expt_tp.size()
        install(chunk, architecture, Kernels(), *sizes)
        chunk.decoder.register_forward_pre_hook(partial(_guard, chunk), with_kwargs=True)


def _guard(model: Any, decoder: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    refuse(coverage.gaps(model))
    if kwargs.get("inference_context") is not None:
        check_generates()
        if model.pg_collection.cp.size() > 1:
            raise UsageError("Generation has no context parallelism. Build its model with CP1.")
    elif kwargs.get("packed_seq_params") is None:
        check_mask(kwargs.get("attention_mask"), model.pg_collection.cp)


def install(
    model: Any, architecture: Any, kernels: Kernels, slices: int, expert_slices: int
) -> set[str]:
    """Return the operators that every forward pass will now call on this rank."""
    check_invariant(spec := spec_of(architecture))
    refuse(coverage.uncovered(model, spec))
    config, groups = model.config, model.pg_collection
    if slices % groups.tp.size() or expert_slices % groups.expt_tp.size():
        raise ValueError("slices must be a multiple of TP, and expert_slices of expert TP.")
    forwards = Forwards(kernels, config, groups.tp, slices)
    table = rotary_table(architecture, next(model.parameters()).device) if spec.rope else None
    positional = ["rope"] if spec.rope else []
    by_kind: dict[str, Any] = {
        "rms_norm": (forwards.rms_norm, []),
        "column_linear": (forwards.column_linear, []),
        "row_linear": (forwards.row_linear, []),
        "output_layer": (forwards.output_layer, []),
        "mlp": (forwards.mlp, ["swiglu" if config.gated_linear_unit else "squared_relu"]),
        "attention": (partial(self_attention, kernels, table), ["attention", *positional]),
        "mamba": (partial(mamba_forward, kernels, spec), mamba.OPERATORS),
        "router": (partial(router_forward, kernels), ["route"]),
        "mixture": (Mixture(kernels, groups, expert_slices).forward, ["experts", "combine"]),
    }
    operators = {"linear", "rms_norm", "row_parallel_linear"}
    for kind, module in coverage.places(model):
        forward, called = by_kind[kind]
        replace_forward(module, forward)
        operators.update(called)
        if kind == "attention":
            use_attention(module, kernels)
        elif kind == "mixture":
            pack(module.experts)
            widen_bias(module.router)
    model.position_embedding_type = "none"  # Attention has its own table.
    return operators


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
        return logits.to(output_dtype or logits_dtype(module) or logits.dtype), None

    def row_linear(self, module: Any, x: Tensor) -> tuple[Tensor, None]:
        slices, gather = self.slices // self.tp.size(), gatherer(self.tp)
        y = self.kernels.row_parallel_linear(as_rows(x), module.weight, None, slices, gather)
        y = y.unflatten(0, x.shape[:-1])
        if self.config.sequence_parallel:
            y = parallel.scatter_to_sequence_parallel_region(y, self.tp)
        return y, None

    def mlp(self, module: Any, x: Tensor, **unused: Any) -> tuple[Tensor, None]:
        both = module.linear_fc1(x)[0]
        if self.config.gated_linear_unit:
            activated = self.kernels.swiglu(*as_rows(both).chunk(2, -1))
        else:
            activated = self.kernels.squared_relu(as_rows(both))
        return module.linear_fc2(activated.unflatten(0, both.shape[:-1]))

    def _normalized(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.kernels.rms_norm(as_rows(x), weight, self.config.layernorm_epsilon).view(
            x.shape
        )

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None, scattered: bool) -> Tensor:
        if (asked := autocast_dtype(x)) not in (None, weight.dtype):
            raise UsageError(
                f"Autocast asks for {asked}, but the model is in {weight.dtype}. Build it in "
                f"{asked}, and leave float32 weights to Megatron's optimizer."
            )
        if scattered:
            x = parallel.gather_from_sequence_parallel_region(x, True, self.tp)
        elif self.tp.size() > 1:
            x = parallel.copy_to_tensor_model_parallel_region(x, self.tp)
        return self.kernels.linear(as_rows(x), weight, bias).unflatten(0, x.shape[:-1])
