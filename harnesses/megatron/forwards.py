"""The invariant forward passes of Megatron's norms, linears and MLPs."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel as parallel
from torch import Tensor

from certify.protocol import UsageError
from harnesses.common.forwards import as_rows, autocast_dtype
from harnesses.kernels import Kernels
from harnesses.kernels.gradients import differentiable
from harnesses.megatron.compat.layers import bias_of, is_summed, logits_dtype
from harnesses.megatron.groups import gatherer


@dataclass
class Forwards:
    """A forward pass for each kind of module, on the module's own parameters."""

    kernels: Kernels
    config: Any
    tp: Any
    slices: int
    epsilon: float

    def rms_norm(self, module: Any, x: Tensor) -> Tensor:
        return self.normalized(x, module.weight)

    def column_linear(self, module: Any, x: Tensor) -> tuple[Tensor, None]:
        x = self.spread(self.fused_norm(module, x), self.config.sequence_parallel)
        return self._matmul(x, module.weight, bias_of(module)), None

    def whole_linear(self, module: Any, x: Tensor) -> tuple[Tensor, None]:
        """Every rank has all of its weight."""
        return self._matmul(x, module.weight, bias_of(module)), None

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
        logits = self._matmul(self.spread(x, module.sequence_parallel), weight, None)
        if module.gather_output if runtime_gather_output is None else runtime_gather_output:
            logits = parallel.gather_from_tensor_model_parallel_region(logits, self.tp)
        return logits.to(output_dtype or logits_dtype(module) or logits.dtype), None

    def row_linear(self, module: Any, x: Tensor) -> tuple[Tensor, None]:
        slices, gather = self.slices // self.tp.size(), gatherer(self.tp)
        if (bias := bias_of(module)) is not None and is_summed(self.config, bias):
            bias = self.counted_once(bias)
        y = self.kernels.row_parallel_linear(as_rows(x), module.weight, bias, slices, gather)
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

    def normalized(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.config.layernorm_zero_centered_gamma:
            weight = 1 + weight.float()
        return self.kernels.rms_norm(as_rows(x), weight, self.epsilon).view(x.shape)

    def fused_norm(self, linear: Any, x: Tensor) -> Tensor:
        """Transformer Engine may keep a norm inside the linear that follows it."""
        fused = hasattr(linear, "layer_norm_weight")
        return self.normalized(x, linear.layer_norm_weight) if fused else x

    def spread(self, x: Tensor, scattered: bool) -> Tensor:
        """All rows on each TP rank, whose gradients of them are then summed."""
        if scattered:
            return parallel.gather_from_sequence_parallel_region(x, True, self.tp)
        return (
            x if self.tp.size() == 1 else parallel.copy_to_tensor_model_parallel_region(x, self.tp)
        )

    def counted_once(self, parameter: Tensor) -> Tensor:
        """Each TP rank gets all of this parameter's gradient, and Megatron sums them."""
        return differentiable(Tensor.clone, lambda grad, _: [grad / self.tp.size()], parameter)

    def _matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (asked := autocast_dtype(x)) not in (None, weight.dtype):
            raise UsageError(
                f"Autocast asks for {asked}, but the model is in {weight.dtype}. Build it in "
                f"{asked}, and leave float32 weights to Megatron's optimizer."
            )
        return self.kernels.linear(as_rows(x), weight, bias).unflatten(0, x.shape[:-1])
